from pycasp.io import content_digest, file_stamp


def test_a_folder_s_digest_sees_an_edit_behind_a_link_and_survives_a_loop_of_links(tmp_path):
    for name in ("given", "elsewhere"):
        (tmp_path / name).mkdir()
    folder, file = tmp_path / "given", tmp_path / "elsewhere/a.txt"
    (folder / "link").symlink_to(file.parent)
    for name in ("loop", "another loop"):
        (folder / name).symlink_to(folder)
    digests = []
    for text in ("first", "the second"):
        file.write_text(text)
        digests.append(content_digest(folder, file_stamp(folder)))
    assert None not in digests
    assert digests[0] != digests[1]
