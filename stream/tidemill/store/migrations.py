"""Upgrades the headers of earlier snapshot formats. Each `set_state` fills in the state that they lack."""

from tidemill.steps import JsonObject

FORMAT = 2
_FORMAT_1_MAX_HELD = 10


def migrate_header(fields: JsonObject, stored_format: int) -> JsonObject:
    """Return the `fields` of a header of `stored_format`, in the current format."""
    if stored_format < 2:
        # Format 1 stored the default of snapshots.max_held, which promoted every eleventh regression.
        snapshot_settings = fields["settings"].get("snapshots", {})
        if snapshot_settings.get("max_held") == _FORMAT_1_MAX_HELD:
            snapshot_settings["max_held"] = None
        if fields["held"]:
            fields["hold_reason"] = f"Version {fields['version']} is held back: its recent loss was high."
    # A run that has no hazards in its state cannot resume with them.
    fields["settings"].get("labels", {}).setdefault("early_learning", False)
    # pydantic 2.10 ignored `serialize_by_alias`, and stored `class` under its attribute name.
    for section in (fields["settings"], *fields["settings"].get("challengers", {}).values()):
        if "class_" in (model := section.get("model", {})):
            model["class"] = model.pop("class_")
    return fields
