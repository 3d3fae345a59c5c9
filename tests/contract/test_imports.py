"""The import graph of the package. import-linter checks its layers."""

from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycle():
    """Type-only and function-level imports count too. `static_order` raises CycleError and names a cycle."""
    graph = grimp.build_graph("fieldcast", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("fieldcast.core.errors") < order.index("fieldcast.api.fit")
