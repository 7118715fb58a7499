"""A result in which every text from outside tries to be more than text."""

from llm_parity.records import run_folder
from llm_parity.records.finding import error
from tests.stored import failing, night

TEXT = '=cmd|" /C x"!A1 </script><img src=x onerror="window.pwned=1"> [red]\x1b]0;title\x07\x1b[31m ``` [a](b)\n# h'


def hostile_run(folder):
    case = failing()
    texts = tuple(text.but(prompt=TEXT, tokens=(TEXT,) * len(text.tokens)) for text in case.evidence.texts)
    evidence = case.evidence.but(texts=texts, parting=case.evidence.parting.but(shared=TEXT, engine=TEXT))
    names = dict.fromkeys(("id", "model", "command", "first_fault"), TEXT)
    report = night(
        1,
        case.but(**names, findings=(error("engine", "x", TEXT, TEXT),), evidence=evidence, log="log", bisect=None),
        title=TEXT,
    )
    run_folder.save(folder, report)
    (folder / "log").write_text(TEXT)
    return report
