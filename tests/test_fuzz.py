from fuzz import fuzz


def test_damaged_inputs_are_read_or_refused(tmp_path):
    assert fuzz(tmp_path, 600).keys() == {"read", "refused"}
