seed_everything: 0
model:
  lr: 1e-1
trainer:
  max_epochs: 20
  default_root_dir: outputs
  callbacks:
    - class_path: lightning_snapshot.EMACallback
      init_args:
        decay: 0.995
        start_step: 0.1 # A share of the run.
        exclude: "*.running_*" # One pattern, or a list.
    - class_path: lightning_snapshot.EMACallback
      init_args:
        name: slow
        use: raw
        decay:
          class_path: lightning_snapshot.HalfLife
          init_args:
            steps: 1e3
        exclude: [net.0, net.1]
        device: cpu
    - class_path: lightning_snapshot.SnapshotEnsembleCallback
      init_args:
        n_cycles: 4
        min_lr: 1e-3
        warmup_steps: 0.02
        # dirpath: ~/runs/first/snapshots
    - class_path: lightning_snapshot.PostHocEMACallback
      init_args:
        sigma_rels: [0.05, 0.10]
        save_every_n_steps: 50
