"""Audits: find the shortcuts that a model relies on, and the faults of its data.

`run` makes one `survey` of the photos, and takes held-out `predictions` from it. Shortcuts with no
location are `slices`. Local ones are `suspects`: `concept_groups` of the audit's `bank`, tested by
`interventions`. `metadata` and `data_checks` examine the dataset, and `verdict` gives the status.
`drift` compares the photos with a second set, and `gates` decide whether a release may go on.
"""
