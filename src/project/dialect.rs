//! Which dialect a project's SQL is in, and the functions that it defines.

use std::path::Path;

use itertools::Itertools;

use super::Project;
use super::files::Text;
use super::jinja::Jinja;
use super::nodes::name_of;
use super::yaml::Yaml;
use crate::model::{Dialect, Result, SqlFunction, SqlSettings, normal_name};

impl Project {
    pub fn sql_settings(&self) -> &SqlSettings {
        &self.jinja.sql
    }

    /// Whether its dialect is only a default, which gives way to that of a table that exists.
    pub fn has_default_dialect(&self) -> bool {
        self.settings.get("dialect").is_none() && self.is_dbt_project()
    }

    /// The same project, with its templates rendered for another dialect.
    pub fn in_dialect(&self, dialect: Dialect) -> Result<&Self> {
        if dialect == self.jinja.sql.dialect {
            return Ok(self);
        }
        let load = || Self::load_in(&self.config, self.given_vars.as_deref(), Some(dialect));
        self.in_other_dialects[dialect as usize].get_or_init(load).as_ref().map_err(Clone::clone)
    }
}

/// The adapter of the project's profile. Nothing else in `profiles.yml` is rendered, as it holds credentials.
pub(super) fn of_profile(root: &Path, jinja: &Jinja) -> Option<Dialect> {
    let profiles = Yaml::parse_as_dbt(&Text::read(root, &root.join("profiles.yml")).ok()?).ok()?;
    let rendered = |holder: &Yaml, key| {
        let mut value = holder.get(key)?.clone();
        jinja.render_value(&mut value).ok()?;
        value.scalar().map(str::to_owned)
    };
    let only = || profiles.entries().filter(|(name, _)| *name != "config").exactly_one().ok().map(|(_, only)| only);
    let profile = jinja.profile.as_deref().and_then(|name| profiles.get(name)).or_else(only)?;
    let outputs = profile.get("outputs")?;
    // Developers often run DuckDB where production runs a warehouse.
    let target = [jinja.target.string("name"), Some("prod".to_owned()), rendered(profile, "target")];
    let adapter = match target.iter().flatten().find_map(|name| outputs.get(name)) {
        Some(output) => rendered(output, "type"),
        None => outputs.entries().map(|(_, output)| rendered(output, "type")).all_equal_value().ok()?,
    };
    Dialect::named(&adapter?)
}

pub(super) fn settings(project_file: &Yaml, dialect: Dialect) -> Result<SqlSettings> {
    let mut settings = SqlSettings::of(dialect);
    for entry in project_file.list("functions") {
        let function = SqlFunction {
            arguments: entry.strings("arguments"),
            expression: entry.string("expression").unwrap_or_default(),
        };
        let name = name_of(entry).rsplit('.').next().unwrap_or_default();
        if settings.functions.insert(normal_name(name), function).is_some() {
            return Err(entry.at.error(format!("function `{name}` is defined twice")));
        }
    }
    Ok(settings)
}
