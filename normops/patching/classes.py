"""Migration of whole models that 0.2.0 pickled. They create each patched or fused module by `classes._blank`.

They also name `norms.NormRecipe`, `fusing.FuseRecipe`, `editing.syntax.Sites`, and `report.Report` and `Entry`.
"""

from .overrides import create_module as _blank

__all__ = ["_blank"]
