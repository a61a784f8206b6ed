# Bind this to the volume that holds the datasets, with volumeName or storageClassName.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: batchwire-data
spec:
  accessModes: [ReadOnlyMany]
  resources:
    requests:
      storage: 1Gi
