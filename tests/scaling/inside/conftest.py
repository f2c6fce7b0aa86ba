from tests.scaling import isolation

collect_ignore_glob = [] if isolation.inside() else ["test_*.py"]
