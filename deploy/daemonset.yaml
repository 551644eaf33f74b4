# One daemon on each node. docs/deploy.md says how to make the image and the secret.
apiVersion: v1
kind: ConfigMap
metadata:
  name: trajcached
data:
  trajcached.toml: |
    listen = "0.0.0.0:7470"

    [tls]
    certificate = "/etc/trajcache/tls/server.pem"
    key = "/etc/trajcache/tls/server.key"
    token_file = "/etc/trajcache/tls/tokens"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: trajcached
spec:
  selector:
    matchLabels: {app: trajcached}
  template:
    metadata:
      labels: {app: trajcached}
    spec:
      automountServiceAccountToken: false
      # The daemon gives running steps 30 seconds, and then stores its live branches.
      terminationGracePeriodSeconds: 150
      containers:
        - name: trajcached
          image: trajcached
          args: [--config, /etc/trajcache/settings/trajcached.toml]
          # Without a device plugin, only a privileged container may open /dev/fuse and /dev/net/tun.
          securityContext: {privileged: true}
          ports:
            - {name: grpc, containerPort: 7470}
          readinessProbe:
            tcpSocket: {port: grpc}
          volumeMounts:
            - {name: store, mountPath: /var/lib/trajcache}
            - {name: settings, mountPath: /etc/trajcache/settings, readOnly: true}
            - {name: tls, mountPath: /etc/trajcache/tls, readOnly: true}
      volumes:
        - name: store
          hostPath: {path: /var/lib/trajcache, type: DirectoryOrCreate}
        - name: settings
          configMap: {name: trajcached}
        - name: tls
          secret: {secretName: trajcached, defaultMode: 256}
---
# A branch lives in one daemon, so each pod always reaches the one on its own node.
apiVersion: v1
kind: Service
metadata:
  name: trajcached
spec:
  selector: {app: trajcached}
  internalTrafficPolicy: Local
  ports:
    - {name: grpc, port: 7470, targetPort: grpc}
