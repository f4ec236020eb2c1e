"""Unity Catalog's limits on tags, laid over MLflow's own database."""

import re

import mlflow
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore


def as_unity_catalog(monkeypatch):
    def limited(method):
        def call(store, *arguments, **options):
            given = [
                each for own in (*arguments, *options.values()) for each in (own if isinstance(own, list) else [own])
            ]
            for tag in (each for each in given if hasattr(each, "key")):
                if re.search(r"[.,=/:-]", tag.key) or len(tag.value) > 256:
                    raise MlflowException.invalid_parameter_value(f"The tag {tag.key} is not allowed.")
            return method(store, *arguments, **options)

        return call

    def without_tags(store, *arguments, search=SqlAlchemyStore.search_model_versions, **options):
        page = search(store, *arguments, **options)
        return PagedList([ModelVersionSearch(each.name, each.version, 0) for each in page], page.token)

    for name in (
        "create_registered_model",
        "create_model_version",
        "set_registered_model_tag",
        "set_model_version_tag",
    ):
        monkeypatch.setattr(SqlAlchemyStore, name, limited(getattr(SqlAlchemyStore, name)))
    monkeypatch.setattr(SqlAlchemyStore, "search_model_versions", without_tags)
    monkeypatch.setattr(mlflow, "get_registry_uri", lambda: "databricks-uc")
