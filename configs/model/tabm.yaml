# An ensemble of MLPs with shared weights and binned numbers, for tables.
_target_: trainer.models.tabm.TabM
