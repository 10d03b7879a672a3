"""Models as scikit-learn's and XGBoost's exporters write them."""

import numpy as np
import pytest

from tests.support import CPU, assert_same, open_session, random_array, run_onnxruntime

skl2onnx = pytest.importorskip("skl2onnx")

from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing, svm, tree  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # the exporters' own

X = random_array((300, 4))
SCORE = X[:, 0] - X[:, 1] * X[:, 2] + random_array((300,))
UNSEEN = random_array((50, 4), seed=1)


def assert_runs_like_onnxruntime(model, rows=UNSEEN):
    feed = {model.graph.input[0].name: rows}
    assert_same(open_session(model, CPU).run(None, feed), run_onnxruntime(model, feed), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "labels", [(SCORE > 0).astype(int), np.array(["a", "b", "c"])[np.digitize(SCORE, [-1, 1])]], ids=["binary", "named"]
)
@pytest.mark.parametrize(
    "classifier",
    [
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(7, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=5, random_state=0),
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        neighbors.KNeighborsClassifier(3),
        svm.LinearSVC(),
        svm.SVC(kernel="poly"),
        svm.SVC(probability=True, random_state=0),
    ],
    ids=lambda classifier: type(classifier).__name__,
)
def test_classifiers(classifier, labels):
    assert_runs_like_onnxruntime(skl2onnx.to_onnx(classifier.fit(X, labels), X[:1]))


@pytest.mark.parametrize(
    "regressor",
    [
        ensemble.ExtraTreesRegressor(5, random_state=0),
        linear_model.Ridge(),
        svm.SVR(),
        svm.SVR(kernel="sigmoid", gamma=0.05),
    ],
    ids=lambda regressor: type(regressor).__name__,
)
def test_regressors(regressor):
    assert_runs_like_onnxruntime(skl2onnx.to_onnx(regressor.fit(X, SCORE), X[:1]))


@pytest.mark.parametrize("edges", [None, [0], [-1, 1]], ids=["regression", "binary", "three_classes"])
def test_xgboost_with_missing_values(edges):
    xgboost, onnxmltools = pytest.importorskip("xgboost"), pytest.importorskip("onnxmltools")
    kind, target = (xgboost.XGBClassifier, np.digitize(SCORE, edges)) if edges else (xgboost.XGBRegressor, SCORE)
    booster = kind(n_estimators=6, n_jobs=1).fit(np.where(X > 1, np.nan, X), target)
    rows = onnxmltools.convert.common.data_types.FloatTensorType([None, 4])
    model = onnxmltools.convert_xgboost(booster, initial_types=[("rows", rows)])
    assert_runs_like_onnxruntime(model, np.where(UNSEEN > 1, np.nan, UNSEEN))
