# Headless: the name gives every pod's address, and a Loader draws from all of them.
apiVersion: v1
kind: Service
metadata:
  name: batchwire
spec:
  clusterIP: None
  publishNotReadyAddresses: true # a pod with one slow or broken dataset still serves the others
  selector: { app: batchwire }
  ports:
    - { name: grpc, port: 50051 }
    - { name: status, port: 51051 }
