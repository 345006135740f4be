from mpunet_variants.cohort.cases import Case
from mpunet_variants.cohort.splitting import folds_of


def test_a_seed_gives_the_folds_that_stored_studies_have():
    cases = [Case(str(index), (), (), f"s{index}") for index in range(11)]
    marks = {"train": ".", "validation": "v", "test": "T"}
    folds = ["".join(marks[case.role] for case in fold) for fold in folds_of(cases, 3, seed=0)]
    assert folds == ["v.vT.TT...T", "T.T.T..vvT.", ".T.v.v.TT.."]
