root_dir: ${oc.env:PROJECT_ROOT,${hydra:runtime.cwd}}
log_dir: ${paths.root_dir}/logs
