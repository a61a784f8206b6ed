# All pods write to this volume. Its file system must support flock.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: batchwire-state
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 500Gi
