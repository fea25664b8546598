//! dbt's selection syntax: a space is union, a comma is intersection, and a term is `[@][N+][method:]value[+N]`.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde_json::Value as Json;

use super::graph::Nodes;
use super::node::Body;
use super::yaml::Yaml;
use super::{Kind, Node, Project, RUN_RESULTS_FILE, SOURCES_FILE};
use crate::model::{Error, Event, Observer, Result, nearest, time};

const METHODS: &str = "`tag`, `source`, `path`, `file`, `fqn`, `config.KEY`, `resource_type`, `test_name`, `test_type`, `group`, \
     `package`, `result` or `source_status`";

/// Which nodes a command is about.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Everything, if it is empty.
    pub select: Vec<String>,
    pub exclude: Vec<String>,
    /// The name of one in `selectors.yml`.
    pub selector: Option<String>,
    /// The `target/` folder of an earlier run, for `result:` and `source_status:`.
    pub state: Option<PathBuf>,
}

type Matcher<'a> = Box<dyn Fn(&Node) -> bool + 'a>;

impl Project {
    /// The enabled nodes of these kinds that a selection picks, parents first.
    pub fn select(&self, selection: &Selection, kinds: &[Kind], observer: &Observer) -> Result<Vec<&Node>> {
        let union = |specs: &[String]| {
            let mut chosen = Nodes::new();
            for spec in specs.iter().flat_map(|spec| spec.split_whitespace()) {
                let terms = spec.split(',').map(|term| self.term(term, selection, kinds, observer));
                chosen.extend(terms.process_results(|sets| sets.reduce(|a, b| &a & &b))?.unwrap_or_default());
            }
            Ok::<_, Error>(chosen)
        };
        let is_unspecified =
            selection.select.is_empty() && selection.exclude.is_empty() && selection.selector.is_none();
        let selector = if is_unspecified { self.default_selector()? } else { selection.selector.as_deref() };
        let included = match selector {
            Some(name) => self.selector(name, &|spec| union(&[spec.to_owned()]), 0)?,
            None if selection.select.is_empty() => (0..self.nodes.len()).collect(),
            None => union(&selection.select)?,
        };
        let mut chosen = &included - &union(&selection.exclude)?;
        chosen.retain(|index| kinds.contains(&self.nodes[*index].kind) && self.is_enabled(&self.nodes[*index]));
        Ok(self.in_order(&chosen))
    }

    fn term(&self, term: &str, selection: &Selection, kinds: &[Kind], observer: &Observer) -> Result<Nodes> {
        let depth = |digits: &str| if digits.is_empty() { Some(usize::MAX) } else { digits.parse().ok() };
        let (is_at, rest) = term.strip_prefix('@').map_or((false, term), |rest| (true, rest));
        let (up, rest) = rest.split_once('+').and_then(|(n, rest)| Some((depth(n)?, rest))).unwrap_or((0, rest));
        let (down, rest) = rest.rsplit_once('+').and_then(|(rest, n)| Some((depth(n)?, rest))).unwrap_or((0, rest));
        if rest.is_empty() || is_at && down > 0 {
            return Err(Error::config(format!("`{term}` is not a selector"))
                .hint("write `[N+][method:]value[+N]` or `@value`, with no space after a comma"));
        }
        let (method, value) = rest.split_once(':').unwrap_or_else(|| match rest {
            _ if rest.contains('/') => ("path", rest),
            _ if [".sql", ".py", ".csv"].iter().any(|ending| rest.ends_with(ending)) => ("file", rest),
            _ => ("fqn", rest),
        });
        let matches = self.matcher(method, value, selection).map_err(|error| error.within(format!("`{term}`")))?;
        let matching = self.nodes.iter().filter(|node| matches(node) && self.is_enabled(node));
        let mut chosen: Nodes = matching.map(|node| node.index).collect();
        if chosen.is_empty() && !matches!(method, "result" | "source_status") {
            let name = |node: &Node| format!("{}{}", if node.kind == Kind::Source { "source:" } else { "" }, node.name);
            let names: Vec<_> = self.nodes.iter().filter(|node| node.kind != Kind::Test).map(name).collect();
            let meant = nearest(rest, names.iter().map(String::as_str)).filter(|meant| *meant != rest);
            let hint = meant.map(|meant| format!("; did you mean `{meant}`?")).unwrap_or_default();
            observer(Event::Warning(format!("`{term}` matches nothing that is enabled{hint}")));
        }
        let below = self.descendants(&chosen, if is_at { usize::MAX } else { down });
        let above = if is_at { self.ancestors(&(&chosen | &below), usize::MAX) } else { self.ancestors(&chosen, up) };
        chosen.extend(below.into_iter().chain(above));
        if kinds.contains(&Kind::Test) {
            chosen.extend(self.children(&chosen, |node| node.kind == Kind::Test));
        }
        Ok(chosen)
    }

    fn matcher<'a>(&'a self, method: &'a str, value: &'a str, selection: &Selection) -> Result<Matcher<'a>> {
        let is = wildcard(value)?;
        Ok(match method {
            "fqn" => {
                let inside = wildcard(&format!("{value}.*"))?;
                Box::new(move |node| {
                    let paths = [node.fqn.join("."), node.fqn[1..].join(".")];
                    node.kind != Kind::Source && (is(&node.name) || paths.iter().any(|path| is(path) || inside(path)))
                })
            }
            "source" => {
                let package = wildcard(if value.matches('.').count() == 2 { value } else { "" })?;
                Box::new(move |node| {
                    let source = &node.fqn[node.fqn.len() - 2];
                    let own_name = if value.contains('.') { &node.name } else { source };
                    node.kind == Kind::Source && (is(own_name) || package(&format!("{}.{}", self.name(), node.name)))
                })
            }
            "path" => {
                let is = wildcard(value.trim_start_matches("./").trim_end_matches('/'))?;
                let holds = move |file: &str| Path::new(file).ancestors().any(|path| is(&path.to_string_lossy()));
                let described_in = |node: &Node| node.entry.at_key("name").file.clone();
                Box::new(move |node| holds(node.path()) || holds(&described_in(node)))
            }
            "file" => Box::new(move |node| {
                let path = Path::new(node.path());
                [path.file_name(), path.file_stem()].iter().flatten().any(|name| is(&name.to_string_lossy()))
            }),
            "tag" => Box::new(move |node| self.tags(node).iter().any(|tag| is(tag))),
            "group" => Box::new(move |node| self.compiled(node).config.text("group").is_some_and(&is)),
            "package" => Box::new(move |_| value == "this" || is(self.name())),
            "resource_type" => Box::new(move |node| node.kind.name() == value),
            "test_name" => Box::new(move |node| matches!(&node.body, Body::Test(test) if is(test.bare_name()))),
            "test_type" => Box::new(move |node| {
                let own_type = if matches!(node.body, Body::Test(_)) { "generic" } else { "singular" };
                node.kind == Kind::Test && (value == own_type || value == "data")
            }),
            "result" => {
                let statuses = results(&earlier(selection)?.join(RUN_RESULTS_FILE), "status")?;
                Box::new(move |node| statuses.get(&node.id).is_some_and(|status| status == value))
            }
            "source_status" => {
                let before = results(&earlier(selection)?.join(SOURCES_FILE), "max_loaded_at")?;
                let now = results(&self.target_folder().join(SOURCES_FILE), "max_loaded_at")?;
                let loaded_at = |times: &HashMap<String, String>, node: &Node| time::parse(times.get(&node.id)?);
                Box::new(move |node| value == "fresher" && loaded_at(&now, node) > loaded_at(&before, node))
            }
            _ => {
                let Some(keys) = method.strip_prefix("config.") else {
                    return Err(
                        Error::config(format!("lakesnap cannot select by `{method}`")).hint(format!("use {METHODS}"))
                    );
                };
                Box::new(move |node| {
                    let found = keys.split('.').try_fold(&self.compiled(node).config, Yaml::get);
                    let is_equal = |item: &Yaml| match item.scalar() {
                        Some(text) => text == value || item.boolean().is_some() && text.eq_ignore_ascii_case(value),
                        None => false,
                    };
                    found.is_some_and(|found| found.items().iter().any(is_equal))
                })
            }
        })
    }
}

fn wildcard(pattern: &str) -> Result<impl Fn(&str) -> bool + use<>> {
    let glob = pattern.contains(['*', '?', '[']).then(|| globset::Glob::new(pattern)).transpose();
    let glob = glob.map_err(Error::config)?.map(|glob| glob.compile_matcher());
    let literal = pattern.to_owned();
    Ok(move |text: &str| glob.as_ref().map_or(text == literal, |glob| glob.is_match(text)))
}

fn earlier(selection: &Selection) -> Result<&Path> {
    let fix = "pass `--state FOLDER`, with a copy of that run's `target/`";
    selection.state.as_deref().ok_or_else(|| Error::config("this needs the results of an earlier run").hint(fix))
}

/// One field of each result in an artifact, by node id.
fn results(path: &Path, field: &str) -> Result<HashMap<String, String>> {
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::config(format!("{} cannot be read: {cause}", path.display()))
            .hint("`source freshness` writes sources.json; `snapshot`, `test` and `build` write run_results.json")
    };
    let bytes = std::fs::read(path).map_err(|error| unreadable(&error))?;
    let artifact: Json = serde_json::from_slice(&bytes).map_err(|error| unreadable(&error))?;
    let results = artifact["results"].as_array().ok_or_else(|| unreadable(&"it has no `results`"))?;
    let pair = |result: &Json| Some((result["unique_id"].as_str()?.to_owned(), result[field].as_str()?.to_owned()));
    Ok(results.iter().filter_map(pair).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::{garble, jumble, pick, seeds};
    use crate::model::ErrorKind;

    #[test]
    fn fuzz_selectors_combine_as_sets_or_are_config_errors() {
        let project = Project::load(&Path::new(env!("CARGO_MANIFEST_DIR")).join("snapshots.yml"), None).unwrap();
        let observer: Observer = std::sync::Arc::new(|_| {});
        let chosen = |select: &str, exclude: &str| -> Result<Nodes> {
            let selection =
                Selection { select: vec![select.into()], exclude: vec![exclude.into()], ..Selection::default() };
            Ok(project.select(&selection, &Kind::ALL, &observer)?.iter().map(|node| node.index).collect())
        };
        let pieces = "orders_snapshot * ? [ ] { } . / : + @ 2 tag: source: path: config. result: shop .sql";
        let values = ["orders_snapshot", "*_snapshot", "source:shop", "source:shop.orders", "config.strategy:check"];
        let term = |rng: &mut fastrand::Rng| {
            let up = ["", "+", "1+", "@"];
            let down = ["", "+", "1", "+99999999999999999999"];
            let usual = [pick(rng, &up), pick(rng, &values), pick(rng, &down)].concat();
            let text = if rng.bool() { usual } else { jumble(rng, pieces, 5) };
            let text = if rng.bool() { garble(rng, &text) } else { text };
            // Spaces and commas are what joins terms.
            text.replace(|c: char| c == ',' || c.is_whitespace(), "")
        };
        let mut overlaps = 0;
        for seed in seeds(1000) {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let a = term(rng);
            let b = term(rng);
            let case = format!("seed {seed}: {a:?} and {b:?}");
            match (chosen(&a, ""), chosen(&b, "")) {
                (Err(error), _) | (_, Err(error)) => assert_eq!(error.kind, ErrorKind::Config, "{case}"),
                _ if a.is_empty() || b.is_empty() => {}
                (Ok(left), Ok(right)) => {
                    assert_eq!(chosen(&format!("{a} {b}"), ""), Ok(&left | &right), "{case}");
                    assert_eq!(chosen(&format!("{a},{b}"), ""), Ok(&left & &right), "{case}");
                    assert_eq!(chosen(&a, &b), Ok(&left - &right), "{case}");
                    overlaps += usize::from(!left.is_disjoint(&right));
                }
            }
        }
        assert!(overlaps > 5, "{overlaps}");
    }
}
