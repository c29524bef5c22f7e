"""Name scopes, variable scopes and get-or-create, as in TensorFlow."""

from shoal.replicas.naming import label, name_scope, variable_scope
from shoal.replicas.variables import get_variable

__all__ = ["get_variable", "label", "name_scope", "variable_scope"]
