//! From a snapshot's config to the rules of its history, refusing keys that contradict one another.

use itertools::Itertools;

use super::yaml::{Data, Yaml};
use crate::model::{
    ExtractKind, HardDeletes, KeyLimit, MetaColumns, Micros, OverwriteCols, Result, Rules, Strategy, debezium,
    normal_name, time,
};

/// With `is_debezium`, the events themselves say what the config leaves out.
pub(super) fn rules(config: &Yaml, is_debezium: bool) -> Result<Rules> {
    let refuse = |key: &str, message: &str, fix: &str| Err(config.at_key(key).error(message).hint(fix));
    let Some(strategy) = config.choice("strategy") else {
        let fix = "set `strategy: timestamp` with `updated_at`, or `strategy: check` with `check_cols`";
        return refuse("strategy", "`strategy` is not set", fix);
    };
    let mut rules = Rules {
        unique_key: expressions(config, "unique_key")?,
        strategy,
        updated_at: expressions(config, "updated_at")?.pop(),
        check_cols: check_cols(config, strategy)?,
        check_exclude_cols: expressions(config, "check_exclude_cols")?,
        hard_deletes: hard_deletes(config)?,
        valid_to_current: valid_to_current(config)?,
        meta: meta_columns(config)?,
        deduplicate_by: Some(expressions(config, "deduplicate_by")?.join(", ")).filter(|order| !order.is_empty()),
        extract: config.choice("extract").unwrap_or_default(),
        delete_scope: expressions(config, "delete_scope")?,
        deleted_when: expressions(config, "deleted_when")?.pop(),
        sequence_by: expressions(config, "sequence_by")?,
        overwrite_cols: overwrite_cols(config)?,
        first_valid_from: expressions(config, "first_valid_from")?.pop().map(quoted_if_time),
        ..Rules::default()
    };
    if is_debezium {
        complete_for_debezium(&mut rules, config);
    }
    let has_time = rules.updated_at.is_some();
    let is_log = rules.extract == ExtractKind::Changes;
    if rules.unique_key.is_empty() {
        refuse("unique_key", "`unique_key` is not set", "set it to the column or columns that identify a row")
    } else if strategy == Strategy::Timestamp && !has_time {
        let fix = "set it to the column that moves when a row changes, or use `strategy: check`";
        refuse("strategy", "`strategy: timestamp` needs `updated_at`", fix)
    } else if is_log && !has_time {
        refuse("extract", "`extract: changes` needs `updated_at`", "set it to the column that orders the changes")
    } else if !is_log && !rules.sequence_by.is_empty() {
        let fix = "set that or, to keep one row of each key, use `deduplicate_by`";
        refuse("sequence_by", "`sequence_by` is only for `extract: changes`", fix)
    } else if !rules.check_exclude_cols.is_empty() && (strategy != Strategy::Check || rules.check_cols.is_some()) {
        refuse("check_exclude_cols", "`check_exclude_cols` is only for `check_cols: all`", "remove one of the two")
    } else if !rules.delete_scope.is_empty() && rules.extract != ExtractKind::Partial {
        refuse("delete_scope", "`delete_scope` is only for `extract: partial`", "set that, or remove `delete_scope`")
    } else {
        Ok(rules)
    }
}

fn overwrite_cols(config: &Yaml) -> Result<Option<OverwriteCols>> {
    if config.text("overwrite_cols").is_some_and(|word| word.trim().eq_ignore_ascii_case("all")) {
        return Ok(Some(OverwriteCols::All));
    }
    Ok(Some(expressions(config, "overwrite_cols")?).filter(|listed| !listed.is_empty()).map(OverwriteCols::Listed))
}

/// SQL would take `1900-01-01` for a subtraction.
fn quoted_if_time(text: String) -> String {
    time::parse(&text).map_or(text, |fixed| format!("'{}'", time::iso(fixed)))
}

fn complete_for_debezium(rules: &mut Rules, config: &Yaml) {
    rules.updated_at.get_or_insert_with(|| debezium::TIME.to_owned());
    rules.deleted_when.get_or_insert_with(|| format!("{} = 'd'", debezium::OPERATION));
    if rules.sequence_by.is_empty() {
        rules.sequence_by.push(debezium::POSITION.to_owned());
    }
    if config.get("hard_deletes").or(config.get("invalidate_hard_deletes")).is_none() {
        rules.hard_deletes = HardDeletes::Invalidate;
    }
}

/// The columns or SQL expressions of a key that takes one or a list.
fn expressions(config: &Yaml, key: &str) -> Result<Vec<String>> {
    let texts: Vec<_> = config.strings(key).iter().map(|text| text.trim().to_owned()).collect();
    if texts.iter().any(String::is_empty) {
        return Err(config.at_key(key).error(format!("`{key}` holds an empty value")));
    }
    Ok(texts)
}

fn check_cols(config: &Yaml, strategy: Strategy) -> Result<Option<Vec<String>>> {
    let columns = expressions(config, "check_cols")?;
    let at = config.at_key("check_cols");
    let is_list = config.get("check_cols").is_some_and(|value| matches!(value.data, Data::List(_)));
    match (strategy, columns.as_slice()) {
        (Strategy::Timestamp, []) => Ok(None),
        (Strategy::Timestamp, _) => Err(at
            .error("`check_cols` has no effect under `strategy: timestamp`")
            .hint("remove it, or use `strategy: check`")),
        (Strategy::Check, []) => Err(config
            .at_key("strategy")
            .error("`strategy: check` needs `check_cols`")
            .hint("set `check_cols: all`, or list the columns to compare")),
        (Strategy::Check, _) if is_list => Ok(Some(columns)),
        (Strategy::Check, [word, ..]) if word.eq_ignore_ascii_case("all") => Ok(None),
        (Strategy::Check, [word, ..]) => {
            Err(at.error("`check_cols` must be `all` or a list").hint(format!("write `[{word}]`")))
        }
    }
}

fn hard_deletes(config: &Yaml) -> Result<HardDeletes> {
    let older =
        config.flag("invalidate_hard_deletes").map(|on| if on { HardDeletes::Invalidate } else { HardDeletes::Ignore });
    let chosen = config.choice("hard_deletes").or(older);
    if older.is_some() && older != chosen {
        let error = config.at_key("hard_deletes").error("`hard_deletes` contradicts `invalidate_hard_deletes`");
        return Err(error.hint("remove `invalidate_hard_deletes`, which is the older spelling"));
    }
    match (["deleted_when", "delete_scope"].into_iter().find(|key| !config.list(key).is_empty()), chosen) {
        (Some(key), Some(HardDeletes::Ignore)) => Err(config
            .at_key(key)
            .error(format!("`{key}` finds deletes, which `hard_deletes: ignore` would pass over"))
            .hint("set `hard_deletes` to `invalidate` or `new_record`")),
        (Some(_), None) => Ok(HardDeletes::Invalidate),
        _ => Ok(chosen.unwrap_or_default()),
    }
}

fn valid_to_current(config: &Yaml) -> Result<Option<Micros>> {
    let key = "dbt_valid_to_current";
    let Some(text) = config.text(key).filter(|text| !text.trim().eq_ignore_ascii_case("null")) else { return Ok(None) };
    let time = crate::sql::constant_time(text);
    time.map(Some).map_err(|error| error.within(format!("{}: `{key}`", config.at_key(key))))
}

fn meta_columns(config: &Yaml) -> Result<MetaColumns> {
    let key = "snapshot_meta_column_names";
    let mut meta = MetaColumns::default();
    let renames = config.pairs(key);
    for name in [&mut meta.scd_id, &mut meta.updated_at, &mut meta.valid_from, &mut meta.valid_to, &mut meta.is_deleted]
    {
        if let Some(other) = renames.get(name).map(|other| other.trim()).filter(|other| !other.is_empty()) {
            *name = other.to_owned();
        }
    }
    meta.is_current = renames.get("dbt_is_current").map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
    let repeated = meta.all().map(normal_name).duplicates().next();
    match repeated {
        Some(name) => Err(config.at_key(key).error(format!("`{key}` gives two columns the name `{name}`"))),
        None => Ok(meta),
    }
}

/// The value of `max_deletes` or `max_changes`.
pub(super) fn key_limit(config: &Yaml, key: &str) -> Result<Option<KeyLimit>> {
    let Some(text) = config.text(key).map(str::trim) else { return Ok(None) };
    let limit = match text.strip_suffix('%') {
        Some(share) => share.trim().parse().ok().filter(|share| (0.0..=100.0).contains(share)).map(KeyLimit::Percent),
        None => text.replace('_', "").parse().ok().map(KeyLimit::Count),
    };
    limit.map(Some).ok_or_else(|| {
        let error = config.at_key(key).error(format!("`{key}` cannot be `{text}`"));
        error.hint("write a share up to `100%`, such as `5%`, or a count of keys, such as `1000`")
    })
}
