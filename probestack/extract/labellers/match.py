"""The default labeller: does the response state one of the references?"""

from probestack.extract.labellers.base import Answer, Verdict


def judge_match(answer: Answer) -> Verdict:
    response = answer.response.casefold()
    for reference in answer.references:
        if reference.casefold() in response:
            return Verdict(hallucinated=False, raw=reference)
    return Verdict(hallucinated=True)
