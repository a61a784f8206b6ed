apiVersion: batch/v1
kind: Job
metadata:
  name: batchwire-prepare
spec:
  completionMode: Indexed
  completions: 16 # the same number as in --part
  parallelism: 16
  backoffLimit: 48 # a part that is started again goes on where it stopped
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: prepare
          image: batchwire
          command: [batchwire-server, prepare]
          # Name the dataset by the path or URL at which the servers find it.
          args: [/data/shards, --part=$(JOB_COMPLETION_INDEX)/16]
          env: # the same as the servers'
            - { name: BATCHWIRE_STATE_SIZE, value: 400G }
          resources:
            requests: { cpu: 4, memory: 8Gi }
            limits: { cpu: 4, memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data, readOnly: true }
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: batchwire-data, readOnly: true }
        - name: state
          persistentVolumeClaim: { claimName: batchwire-state }
        - { name: tmp, emptyDir: {} }
