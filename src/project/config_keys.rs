//! Every key of the project's YAML files.

use super::yaml_validation::Shape::{Any, Choice, Count, Flag, List, Map, Pairs, Template, Text, Texts};
use super::yaml_validation::{Key, Keys, names_of};
use crate::model::{
    Dialect, ExtractKind, FileFormat, HardDeletes, Mask, OnLateData, OnSchemaChange, RaggedRows, Strategy,
};

fn words(words: &str) -> Vec<String> {
    words.split(' ').map(str::to_owned).collect()
}

pub fn file_formats() -> Vec<String> {
    [names_of::<FileFormat>(), words("jsonl ndjson")].concat()
}

/// The keys that dbt does not have. In its files, where unknown keys pass, a near miss of one of these does not.
pub const OWN_KEYS: &str = "overwrite_cols first_valid_from mask aliases keep_history check_exclude_cols on_late_data deduplicate_by max_deletes max_changes \
    extract delete_scope sequence_by deleted_when deletion_vectors storage_options timezone ready_marker manifest settle skip \
    delimiter skip_rows ragged_rows null_values date_format timestamp_format decimal_separator records_path";

const NAME: Key = ("name", Text, "The name by which it is selected and referred to.");
const DESCRIPTION: Key = ("description", Template, "What it holds.");
const TAGS: Key = ("tags", Texts, "Names for `--select tag:NAME`.");
const ENABLED: Key = ("enabled", Flag, "`false` leaves it out of every command.");
const EXTERNAL_KEY: Key = ("external", Map(&EXTERNAL), "Where the extracts are, and how to read them.");
const STORAGE_OPTIONS: Key = ("storage_options", Pairs, "Credentials and endpoint, in place of any inherited ones.");
const COLUMNS: Key = ("columns", List(&Map(&COLUMN)), "Types, former names and tests of columns.");
const TESTS: &[Key] = &[
    ("data_tests", List(&Any), "`unique`, `not_null`, `accepted_values`, `relationships` or a project's own test."),
    ("tests", List(&Any), "The older name of `data_tests`."),
];

const PROPERTIES: &[Key] = &[
    ("sources", List(&Map(&SOURCE)), "The systems that extracts come from."),
    ("snapshots", List(&Map(&SNAPSHOT)), "The tables of history."),
    ("models", List(&Map(&MODEL)), "Tests and config of the `.sql` files under `models/`."),
    ("analyses", List(&Map(&MODEL)), "Config of the `.sql` files under `analyses/`."),
    ("seeds", List(&Map(&MODEL)), "Tests and config of a dbt project's seeds."),
    ("data_tests", List(&Map(&MODEL)), "Config of a dbt project's singular tests."),
];
const OTHER_PROPERTIES: &str =
    "version anchors macros exposures metrics semantic_models saved_queries groups unit_tests functions tests";

pub const PROPERTY_FILE: Keys =
    Keys { title: "a properties file", known: &[PROPERTIES], required: &[], ignored: OTHER_PROPERTIES };

pub const PROJECT_FILE: Keys = Keys {
    title: "the project file",
    known: &[
        &[
            ("name", Text, "The project's name in ids. Default: that of `dbt_project.yml`, else `lakesnap`."),
            ("warehouse", Text, "The folder or URL under which tables live. Default: `warehouse/` beside this file."),
            ("dialect", Choice(names_of::<Dialect>), "The warehouse whose syntax and values the SQL has."),
            ("functions", List(&Map(&FUNCTION)), "SQL functions that the warehouse has and the dialect does not."),
            ("catalog", Map(&CATALOG), "Where each table is registered."),
            ("vars", Any, "Values for `var()`. `--vars` overrides them."),
            ("target", Map(&TARGET), "What `target` holds in Jinja."),
            STORAGE_OPTIONS,
            EXTERNAL_KEY,
        ],
        PROPERTIES,
    ],
    required: &[],
    ignored: OTHER_PROPERTIES,
};

const CATALOG: Keys = Keys {
    title: "the `catalog`",
    known: &[&[
        ("type", Choice(|| words("glue unity")), "AWS Glue, or Unity Catalog."),
        ("url", Text, "The server. For Glue the default is `AWS_ENDPOINT_URL_GLUE`, or else AWS."),
        ("catalog", Text, "In Unity, the catalog's name. In Glue, the id of another account's catalog."),
        ("token", Text, "For Unity, a bearer token."),
        ("region", Text, "For Glue. Default: that of the tables."),
    ]],
    required: &["type"],
    ignored: "",
};

const FUNCTION: Keys = Keys {
    title: "a function",
    known: &[&[
        ("name", Text, "The name by which SQL calls it, with any schema or none."),
        DESCRIPTION,
        ("arguments", Texts, "The names of its arguments."),
        ("expression", Text, "Its value, in the project's dialect."),
    ]],
    required: &["name", "expression"],
    ignored: "",
};

pub const TARGET: Keys = Keys {
    title: "the `target`",
    known: &[&[
        ("name", Text, "Default: `prod`."),
        ("schema", Text, "If set, tables go to this schema or to `<this>_<their own>`, as in dbt."),
        ("database", Text, "The database of tables that name none."),
    ]],
    required: &[],
    ignored: "profile_name threads dbname project dataset catalog user role warehouse account host port",
};

pub const DBT_PROJECT: Keys = Keys {
    title: "a dbt project file",
    known: &[&[
        NAME,
        ("model-paths", Texts, ""),
        ("snapshot-paths", Texts, ""),
        ("analysis-paths", Texts, ""),
        ("macro-paths", Texts, ""),
        ("seed-paths", Texts, ""),
        ("test-paths", Texts, ""),
        ("target-path", Text, ""),
        ("packages-install-path", Text, ""),
    ]],
    required: &[],
    ignored: "*",
};

const EXTERNAL: Keys = Keys {
    title: "an `external` block",
    known: &[&[
        ("location", Text, "A file, folder, glob or Delta table. May hold `{as_of}`, `{source}` and `{table}`."),
        ("file_format", Choice(file_formats), "Default: detected."),
        ("timezone", Text, "The zone of timestamps that have none, such as `Europe/Paris`. Default: UTC."),
        ("ready_marker", Text, "A file, such as `_SUCCESS`, without which an extract is not complete."),
        ("manifest", Text, "A file that lists the files of a complete extract."),
        ("settle", Text, "How old an extract's newest file must be before it is applied, such as `15m`."),
        ("skip", Texts, "Dates or files to pass over."),
        ("delimiter", Text, "The character between fields."),
        ("quote", Text, "The character around fields."),
        ("escape", Text, "The character before a quote within a field."),
        ("header", Flag, "With `false`, the names come from `columns`, in order."),
        ("skip_rows", Count, "Lines to pass over before the header."),
        ("ragged_rows", Choice(names_of::<RaggedRows>), "What to do with a row that has too few fields."),
        ("null_values", Texts, "Text that stands for NULL."),
        ("encoding", Text, "Such as `windows-1252`. Default: UTF-8."),
        ("date_format", Text, "A strftime layout, such as `%d/%m/%Y`."),
        ("timestamp_format", Text, "A strftime layout, such as `%d/%m/%Y %H:%M`."),
        ("decimal_separator", Text, "`.` or `,`."),
        ("records_path", Text, "Where a JSON document keeps its array of records."),
        ("sheet", Text, "The sheet of a workbook."),
        STORAGE_OPTIONS,
    ]],
    required: &[],
    ignored: "row_format tbl_properties table_properties partitions auto_refresh snowpipe integration infer_schema",
};

const FRESHNESS_KEYS: &[Key] = &[
    ("freshness", Map(&FRESHNESS), "How old the newest row may be. `null` turns the check off."),
    ("loaded_at_field", Text, "The column or expression whose maximum is the load time."),
    ("loaded_at_query", Template, "SQL that gives the load time, with `{{ this }}` for the table."),
];

const FRESHNESS: Keys = Keys {
    title: "a `freshness` block",
    known: &[&[
        ("warn_after", Map(&THRESHOLD), "The age past which the check warns."),
        ("error_after", Map(&THRESHOLD), "The age past which the check fails."),
        ("filter", Text, "A SQL condition on the rows that count."),
    ]],
    required: &[],
    ignored: "",
};

const THRESHOLD: Keys = Keys {
    title: "a freshness threshold",
    known: &[&[
        ("count", Count, "How many periods."),
        ("period", Choice(|| words("second minute hour day")), "The unit of `count`."),
    ]],
    required: &[],
    ignored: "",
};

const SOURCE_KEYS: &[Key] = &[
    NAME,
    DESCRIPTION,
    TAGS,
    EXTERNAL_KEY,
    STORAGE_OPTIONS,
    ("config", Map(&SOURCE_CONFIG), "Freshness, tags and whether it is enabled."),
];

const SOURCE: Keys = Keys {
    title: "a source",
    known: &[
        SOURCE_KEYS,
        FRESHNESS_KEYS,
        &[
            ("database", Text, "Stands for `{database}` in a location."),
            ("schema", Text, "Stands for `{schema}` in a location. Default: the name."),
            ("tables", List(&Map(&SOURCE_TABLE)), "The tables that are extracted."),
        ],
    ],
    required: &["name"],
    ignored: "loader quoting meta overrides docs",
};

pub const SOURCE_TABLE: Keys = Keys {
    title: "a source table",
    known: &[
        SOURCE_KEYS,
        FRESHNESS_KEYS,
        &[("identifier", Text, "Stands for `{table}` in a location. Default: the name."), COLUMNS],
        TESTS,
    ],
    required: &["name"],
    ignored: "quoting meta docs",
};

pub const SOURCE_CONFIG: Keys = Keys {
    title: "a source's `config`",
    known: &[&[ENABLED, TAGS], FRESHNESS_KEYS],
    required: &[],
    ignored: "event_time meta static_analysis external_location formatter plugin",
};

const COLUMN: Keys = Keys {
    title: "a column",
    known: &[
        &[
            ("name", Text, "Matched without regard to letter case or surrounding spaces."),
            DESCRIPTION,
            ("data_type", Text, "A SQL type, such as `decimal(12,2)`, to which values are converted without loss."),
            ("aliases", Texts, "Other names that the column has had."),
            ("mask", Choice(names_of::<Mask>), "`drop` never stores it, and `hmac` stores only a keyed hash of it."),
            ("quote", Flag, "`true` says that the name is not a SQL expression."),
            ("config", Map(&MODEL_CONFIG), "Tags for the column's tests."),
            TAGS,
        ],
        TESTS,
    ],
    required: &["name"],
    ignored: "meta constraints docs policy_tags granularity dimension entity",
};

const SNAPSHOT: Keys = Keys {
    title: "a snapshot",
    known: &[
        &[
            NAME,
            DESCRIPTION,
            ("relation", Template, "`source('shop', 'orders')`, `ref('model')`, or the location of the extracts."),
            ("config", Map(&SNAPSHOT_CONFIG), "The rules of the history, and where its table is."),
            ("external", Map(&EXTERNAL), "How to read the extracts, where `relation` is a location."),
            COLUMNS,
        ],
        TESTS,
    ],
    required: &["name"],
    ignored: "meta docs quote_columns",
};

pub const SNAPSHOT_CONFIG: Keys = Keys {
    title: "a snapshot's `config`",
    known: &[&[
        ("unique_key", Texts, "A column, a SQL expression, or a list of them."),
        ("strategy", Choice(names_of::<Strategy>), "How a change is recognised."),
        ("updated_at", Text, "A column or SQL expression. Required for `timestamp`."),
        ("check_cols", Texts, "`all`, or a list of columns or SQL expressions. Required for `check`."),
        ("check_exclude_cols", Texts, "Columns left out of `all`."),
        ("overwrite_cols", Texts, "`all`, or the columns that are updated in the open version and open no new one."),
        (
            "first_valid_from",
            Text,
            "A column, SQL expression or date at which a key's first version starts, if earlier.",
        ),
        ("hard_deletes", Choice(names_of::<HardDeletes>), "What happens to a key that is gone. Default: `ignore`."),
        ("invalidate_hard_deletes", Flag, "The older spelling of `hard_deletes: invalidate`."),
        ("dbt_valid_to_current", Text, "The end time of open versions: a date, or SQL. Default: NULL."),
        ("snapshot_meta_column_names", Map(&META_COLUMNS), "Other names for the `dbt_*` columns."),
        ("on_schema_change", Choice(on_schema_change), "Default: `append_new_columns`."),
        ("on_late_data", Choice(names_of::<OnLateData>), "What to do about a late extract or event. Default: `warn`."),
        ("deduplicate_by", Texts, "A SQL `ORDER BY` list. The first row of each key is kept."),
        ("max_deletes", Text, "The share (`5%`) or count of live keys that one extract may delete. Default: `20%`."),
        ("max_changes", Text, "The share (`30%`) or count of live keys that one extract may change. Default: any."),
        ("extract", Choice(names_of::<ExtractKind>), "How much of the table an extract holds. Default: `full`."),
        ("delete_scope", Texts, "Columns within whose values a partial extract is complete."),
        ("sequence_by", Texts, "Columns or SQL expressions that order a change log's events."),
        ("deleted_when", Text, "A SQL condition that marks a row as a delete."),
        ("keep_history", Text, "`vacuum` removes the versions that ended longer ago, such as `2y`. Default: none."),
        ("deletion_vectors", Flag, "Close versions with Delta deletion vectors. Default: `false`."),
        ("table_properties", Pairs, "Properties of the Delta table."),
        ("location", Text, "The table's folder or URL, in place of one under the warehouse."),
        ("database", Text, "The first folder under the warehouse."),
        ("schema", Text, "The second folder under the warehouse."),
        ("alias", Text, "The table's own folder. Default: the snapshot's name."),
        ("target_database", Text, "The older name of `database`, used as it is."),
        ("target_schema", Text, "The older name of `schema`, used as it is."),
        ("materialized", Choice(|| words("snapshot")), "Always `snapshot`."),
        TAGS,
        ENABLED,
    ]],
    required: &[],
    ignored: "meta group docs persist_docs grants quoting event_time pre_hook pre-hook post_hook post-hook \
        static_analysis full_refresh on_configuration_change incremental_strategy contract column_types packages \
        batch_size lookback begin concurrent_batches file_format location_root partition_by clustered_by buckets \
        options compute sync state quote_columns description sql_header transient cluster_by automatic_clustering \
        copy_grants query_tag snowflake_warehouse secure dist sort sort_type bind backup indexes unlogged labels \
        kms_key_name hours_to_expiration require_partition_filter partition_expiration_days tblproperties \
        liquid_clustered_by databricks_compute databricks_tags table_type",
};

/// dbt's other two values are for incremental models, and its snapshots add new columns under both.
fn on_schema_change() -> Vec<String> {
    [names_of::<OnSchemaChange>(), words("ignore sync_all_columns")].concat()
}

const META_COLUMNS: Keys = Keys {
    title: "the `snapshot_meta_column_names`",
    known: &[&[
        ("dbt_scd_id", Text, "The version's id."),
        ("dbt_updated_at", Text, "The row's effective time."),
        ("dbt_valid_from", Text, "The version's start."),
        ("dbt_valid_to", Text, "The version's end."),
        ("dbt_is_deleted", Text, "The mark of a tombstone."),
        ("dbt_is_current", Text, "Adds a boolean column of this name, true in the open version of a live key."),
    ]],
    required: &[],
    ignored: "",
};

const MODEL: Keys = Keys {
    title: "a model",
    known: &[
        &[
            NAME,
            DESCRIPTION,
            ("config", Map(&MODEL_CONFIG), "Tags and whether it is enabled."),
            ("external", Map(&EXTERNAL), "An export of the model, which is read in place of its SQL."),
            COLUMNS,
        ],
        TESTS,
    ],
    required: &["name"],
    ignored: "meta docs tags group access constraints contract versions latest_version deprecation_date time_spine \
        quote_columns semantic_model metrics agg_time_dimension derived_semantics primary_entity",
};

/// A model is never stored, so nearly all of its config means nothing.
pub const MODEL_CONFIG: Keys =
    Keys { title: "a model's `config`", known: &[&[ENABLED, TAGS]], required: &[], ignored: "*" };

pub const SEED_CONFIG: Keys = Keys {
    title: "a seed's `config`",
    known: &[&[ENABLED, TAGS, ("column_types", Pairs, ""), ("delimiter", Text, "")]],
    required: &[],
    ignored: "*",
};

pub const TEST_CONFIG: Keys = Keys {
    title: "a test's `config`",
    known: &[&[
        ("severity", Choice(|| words("error warn")), ""),
        ("warn_if", Text, ""),
        ("error_if", Text, ""),
        ("where", Template, ""),
        ("limit", Count, ""),
        ("fail_calc", Text, ""),
        ENABLED,
        TAGS,
    ]],
    required: &[],
    ignored: "store_failures store_failures_as meta sql_header database schema alias group static_analysis",
};
