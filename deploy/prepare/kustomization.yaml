# The servers of ../kubernetes on a shared state volume, and a job that prepares one dataset in it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes, state.yaml, job.yaml]
images: # the same image as in ../kubernetes/kustomization.yaml
  - name: batchwire
    newName: registry.invalid/batchwire
    newTag: 0.2.0
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: { name: batchwire }
      spec:
        template:
          spec:
            containers:
              - name: server
                env: [{ name: BATCHWIRE_STATE_SIZE, value: 400G }]
            volumes:
              - name: state
                emptyDir: null
                persistentVolumeClaim: { claimName: batchwire-state }
