# An Envoy bootstrap that names no management server: both kinds of resource come from one file.
# A relative path starts from the process's working directory.
dynamic_resources:
  lds_config:
    path_config_source: { path: mesh.yaml }
  cds_config:
    path_config_source: { path: mesh.yaml }
