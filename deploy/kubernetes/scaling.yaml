apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: batchwire
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: batchwire }
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
  behavior:
    scaleDown: { stabilizationWindowSeconds: 900 } # a pod that goes takes its cache with it
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: batchwire
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: batchwire }
