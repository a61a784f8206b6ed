# Four serving processes on one large node. Give each a quarter of it:
#   BATCHWIRE_CPUS=16 BATCHWIRE_MEMORY=64G \
#   docker compose -f docker-compose.yml -f deploy/compose.replicas.yml up
x-share: &share
  cpus: "${BATCHWIRE_CPUS:?the cores of each replica}"
  mem_limit: "${BATCHWIRE_MEMORY:?the memory of each replica}"

x-replica: &replica
  <<: *share
  extends: { file: docker-compose.yml, service: batchwire }

services:
  batchwire: *share
  replica2:
    <<: *replica
    ports: !override ["50052:50051"]
  replica3:
    <<: *replica
    ports: !override ["50053:50051"]
  replica4:
    <<: *replica
    ports: !override ["50054:50051"]
