# Networks, boosted trees and a kernel regression in one, for tables of up to some tens of thousands of rows.
_target_: trainer.models.blend.model.Blend
