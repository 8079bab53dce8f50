# An Envoy bootstrap that takes its Listeners from a file, where yours may name a control plane.
dynamic_resources:
  lds_config:
    path_config_source: { path: listener.yaml }
