//! A source table's freshness check, through dbt's cascade.

use serde::Serialize;

use super::files::Text;
use super::node::Body;
use super::yaml::Yaml;
use super::{Node, Project};
use crate::model::{Query, Result};

/// How old a source table may be. It serialises as the `criteria` of `sources.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Freshness {
    /// `None` when it was switched off.
    pub warn_after: Option<Threshold>,
    pub error_after: Option<Threshold>,
    pub filter: Option<String>,
}

/// An age. One that lacks either half sets no limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Threshold {
    pub count: Option<u64>,
    pub period: Option<String>,
}

/// dbt's schema for `sources.json` has no seconds.
impl Serialize for Threshold {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.period.as_deref() {
            Some("second") => {
                serde_json::json!({"count": self.count.map(|count| count.div_ceil(60)), "period": "minute"})
            }
            period => serde_json::json!({"count": self.count, "period": period}),
        }
        .serialize(serializer)
    }
}

impl Threshold {
    pub fn seconds(&self) -> Option<u64> {
        let unit = match self.period.as_deref()? {
            "day" => 86_400,
            "hour" => 3600,
            "minute" => 60,
            _ => 1,
        };
        Some(self.count?.saturating_mul(unit))
    }
}

/// How a source table's load time is measured.
pub enum LoadedAt {
    /// A SELECT of one value.
    Query(Query),
    /// The maximum of a column or expression.
    Field(String),
    /// The modification time of its newest file.
    Modified,
}

impl Freshness {
    fn has_limit(&self) -> bool {
        [&self.warn_after, &self.error_after].into_iter().flatten().any(|limit| limit.seconds().is_some())
    }

    /// Lays a `freshness` value over the inherited one. `None` is `freshness: null`.
    fn overlay(inherited: Option<Self>, own: &Yaml) -> Option<Self> {
        let unset = || Some(Threshold::default());
        let mut merged = inherited.unwrap_or(Self { warn_after: unset(), error_after: unset(), filter: None });
        for (key, slot) in [("warn_after", &mut merged.warn_after), ("error_after", &mut merged.error_after)] {
            let Some(written) = own.entry(key) else { continue };
            let threshold = Threshold { count: written.count("count"), period: written.string("period") };
            if written.is_null() || threshold.seconds().is_some() {
                *slot = threshold.seconds().map(|_| threshold);
            }
        }
        merged.filter = own.string("filter").or(merged.filter);
        (!own.is_null()).then_some(merged)
    }
}

impl Project {
    /// The thresholds of a source table, or `None` if it is not checked.
    pub fn freshness(&self, node: &Node) -> Option<Freshness> {
        let written = || levels(node).filter_map(|level| level.entry("freshness"));
        let own = written().fold(None, Freshness::overlay).filter(Freshness::has_limit);
        if own.is_some() || written().last().is_some_and(Yaml::is_null) {
            return own;
        }
        let defaults = self.checked_defaults(node).ok()?;
        Freshness::overlay(None, defaults.get("freshness")?).filter(Freshness::has_limit)
    }

    pub fn loaded_at(&self, node: &Node) -> Result<LoadedAt> {
        let defaults = self.checked_defaults(node)?;
        let mut field = None;
        let mut query = None;
        for level in [&defaults].into_iter().chain(levels(node)) {
            match (level.get("loaded_at_field"), level.get("loaded_at_query")) {
                (Some(_), Some(both)) => {
                    return Err(both
                        .at
                        .error("`loaded_at_field` and `loaded_at_query` are both set")
                        .hint("remove one"));
                }
                (None, None) if std::ptr::eq(level, &node.entry) && level.entry("loaded_at_field").is_some() => {
                    field = None
                }
                (None, None) => {}
                own => (field, query) = own,
            }
        }
        let text = |yaml: &Yaml| yaml.scalar().unwrap_or_default().trim().to_owned();
        Ok(match (query, field) {
            (Some(query), _) => {
                LoadedAt::Query(self.render_query(&Text { at: query.at.clone(), text: text(query) }, Some(node))?)
            }
            (_, Some(field)) if text(field).is_empty() => return Err(field.at.error("`loaded_at_field` is empty")),
            (_, Some(field)) => LoadedAt::Field(text(field)),
            _ => LoadedAt::Modified,
        })
    }

    fn checked_defaults(&self, node: &Node) -> Result<Yaml> {
        let mut defaults = self.defaults(node);
        node.kind.config_keys().conform(&mut defaults, &self.jinja)?;
        Ok(defaults)
    }
}

/// Lowest first: the source, its `config`, the table, its `config`.
fn levels(node: &Node) -> impl Iterator<Item = &Yaml> {
    let source = if let Body::Table(source) = &node.body { Some(source) } else { None };
    source.into_iter().chain([&node.entry]).flat_map(|entry| [Some(entry), entry.get("config")]).flatten()
}
