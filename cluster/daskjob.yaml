# A build on GKE, with the Dask operator installed. Replace IMAGE, the two URLs and the target, then:
#   kubectl apply -f cluster/daskjob.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dz # Grant it roles/storage.objectUser on the buckets, through Workload Identity.
---
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dz-build
spec:
  job:
    spec:
      serviceAccountName: dz
      restartPolicy: Never # A job that fails ends the cluster. Delete it and apply this again, and the build resumes.
      # Workers may be preempted, but the build ends with this pod or the scheduler's.
      affinity: &off-spot-nodes
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: cloud.google.com/gke-spot, operator: DoesNotExist }
                  - { key: cloud.google.com/gke-preemptible, operator: DoesNotExist }
      containers:
        - name: job
          image: &image IMAGE
          # The operator sets DASK_SCHEDULER_ADDRESS.
          args: [python, cluster/job.py, "gs://BUCKET/clicks/*.csv", "gs://BUCKET/clicks.zarr", --target, clicked]
          resources:
            requests: { cpu: "1", memory: 4Gi }
  cluster:
    spec:
      worker:
        replicas: 8
        spec:
          serviceAccountName: dz
          nodeSelector:
            cloud.google.com/gke-spot: "true"
          tolerations:
            - { key: cloud.google.com/gke-spot, operator: Equal, value: "true", effect: NoSchedule }
          containers:
            - name: worker
              image: *image
              args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4", --memory-limit, 15GiB]
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { memory: 16Gi }
      scheduler:
        spec:
          affinity: *off-spot-nodes
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler]
              ports:
                - { name: tcp-comm, containerPort: 8786, protocol: TCP }
                - { name: http-dashboard, containerPort: 8787, protocol: TCP }
              readinessProbe:
                httpGet: { port: http-dashboard, path: /health }
                periodSeconds: 5
              resources:
                requests: { cpu: "1", memory: 4Gi }
        service:
          type: ClusterIP # Whoever reaches a scheduler can run code on it: never expose it.
          selector:
            dask.org/cluster-name: dz-build
            dask.org/component: scheduler
          ports:
            - { name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm }
            - { name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard }
