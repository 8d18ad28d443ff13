import demo
import torch


def test_the_demo_reports_one_kernel_and_where_it_ran(capsys):
    with torch.cuda.stream(torch.cuda.Stream() if torch.cuda.is_available() else None):
        demo.main()
    text = capsys.readouterr().out
    assert "Regions: 1 kernel, 0 ATen calls" in text
    assert ("Device time" if torch.cuda.is_available() else "the rewritten graph ran in ATen") in text
    rows = [line.split() for line in text.splitlines() if line.startswith(demo.RESULTS)]
    assert len(rows) == len(demo.RESULTS)
    for *_, dtype, eager_dtype, error, eager_error in rows:
        assert dtype == eager_dtype
        assert float(error) <= max(1.1 * float(eager_error), 1e-6)
