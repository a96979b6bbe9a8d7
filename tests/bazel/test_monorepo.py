"""Adoption, shared checks, repository-wide settings and custom operators, under real Bazel."""

from harness.bazel import AUDIT

LOCKED = "[1]"
SETTINGS = "--@rules_pytorch//rules:settings=//:repository.toml"


def test_companys_own_macro(workspace):
    status, log = workspace.logged("run", "//:wrapped", "--", "marks")
    assert status == 0 and LOCKED in log, log
    assert "11 distributions" in workspace.test("//:wrapped.check")[1]


def test_target_with_no_torch(workspace):
    status, log = workspace.test("//:no_torch.check")
    assert status == 0 and "Checked 0 native files" in log, log


def test_audit_needs_no_edit(workspace):
    status, log = workspace.logged("build", *AUDIT, "//:plain", "//:preload", "//:no_torch.check")
    assert status == 0 and log.count("no launcher yet") == 1 and "//:plain\nChecked" in log, log
    assert "OK: 0 errors" in (workspace.folder / "bazel-bin/preload.torchld-audit.txt").read_text()
    status, log = workspace.logged("build", *AUDIT, "//:plain_dropped")
    assert status and "nvidia-cudnn-cu12==9.1.0.70" in log, log


def test_audit_covers_a_library_and_says_what_it_skipped(workspace):
    status, log = workspace.logged("build", *AUDIT, "//:vendored_torch")
    assert status and "libcudnn.so.9" in log, log
    status, log = workspace.logged("build", *AUDIT, "//:optimized")
    assert status == 0 and "//:optimized was skipped: a config_setting is no Python" in log, log


def test_order_of_settings(workspace):
    def strategy(name, *flags):
        status, log = workspace.logged("run", *flags, f"//:{name}", "--", "strategy")
        assert status == 0, log
        return "env" if "strategy env" in log else "preload"

    assert strategy("preload") == "preload"
    assert strategy("preload", SETTINGS) == "env"
    assert strategy("own_settings", SETTINGS) == strategy("own_strategy", SETTINGS) == "preload"


def test_repository_settings_reach_checks_and_audits(workspace):
    flag = "--@rules_pytorch//rules:settings=//:torchld.toml"
    assert workspace.test("//:dropped.check", flag)[0] == 0
    assert workspace.logged("build", *AUDIT, flag, "//:plain_dropped")[0] == 0


def test_many_binaries_share_a_check(workspace):
    status, log = workspace.test("//:shared")
    assert status == 0 and log.count("OK: 0 errors") == 4, log


def test_check_that_only_reads_holds_only_what_it_reads(workspace):
    workspace.must("build", "//:main.check")
    manifest = (workspace.folder / "bazel-bin/main.check.runfiles_manifest").read_text()
    assert "torch/lib/libc10.so" in manifest and "torch/include" not in manifest


def test_binary_with_no_launcher_is_judged_without_one(workspace):
    status, log = workspace.test("//:of_plain")
    assert status and "plain Python does not find" in log and "py_torch_binary" in log, log


def test_live_check_imports_and_is_cached(workspace):
    for _ in range(2):
        status, log = workspace.test("//:live")
        assert status == 0 and "Imported 2 wheels." in log, log
    assert "(cached) PASSED" in log


def test_operator_gets_the_wheels_abi(workspace):
    status, log = workspace.test("//cc:by_hand")
    assert status and "undefined symbol" in log, log
    status, log = workspace.test("//cc:load", "//cc:load.check", "//cc:op_test")
    assert status == 0 and "0 errors, 0 warnings" in log, log
    status, log = workspace.logged("build", "//cc:other_abi")
    assert status and "The locked torch has _GLIBCXX_USE_CXX11_ABI=0" in log


def test_operator_for_wheels_that_are_folders(workspace):
    status, log = workspace.test("//cc:folders_test", "//cc:load_folders")
    assert status == 0 and "2 tests pass" in log, log


def test_check_covers_an_operator_that_was_built_by_hand(workspace):
    status, log = workspace.test("//cc:by_hand.check")
    assert status and "cc/by_hand.so" in log and "-D_GLIBCXX_USE_CXX11_ABI=0" in log, log
