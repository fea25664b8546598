//! Joining a node's SQL to what it reads, and seeing through SQL that only passes a table on.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{self, ObjectName, SetExpr, Statement, TableFactor, visit_relations};
use itertools::Itertools;

use super::files::{At, Text};
use super::jinja::Job;
use super::node::Body;
use super::{Kind, Node, Project};
use crate::model::{Query, Relation, Result, Template, same_name};
use crate::sql::{mentions, one_query};

/// The nodes between the one asked for and the one in hand.
type Trail = Vec<usize>;

impl Project {
    /// The rows of a model, analysis, seed or source table (`source.table`).
    pub fn query_of(&self, name: &str) -> Result<Query> {
        let kinds = [Kind::Model, Kind::Analysis, Kind::Seed, Kind::Source];
        self.query(self.require(&kinds, name, "snapshot, model or analysis")?)
    }

    /// A node's own SQL. One that has none gets a SELECT of all its rows.
    pub fn query(&self, node: &Node) -> Result<Query> {
        self.check_acyclic(node)?;
        self.expand(node, &mut Trail::default())
    }

    /// A node's rendered SQL, if it has any.
    pub fn sql<'a>(&self, node: &'a Node) -> Option<&'a str> {
        Some(self.compiled(node).sql.as_str()).filter(|sql| !sql.is_empty())
    }

    /// What a node's SQL gives: the relation that it reads, if it passes that on unchanged.
    pub(super) fn rows_of(&self, node: &Node) -> Result<Relation> {
        self.query(node).map(simplified)
    }

    /// SQL from the command line, which may hold Jinja and may name nodes as `name` and `source.table`.
    pub fn adhoc(&self, sql: &str) -> Result<Query> {
        let text = Text { at: At { file: "the query".into(), line: 1 }, text: sql.to_owned() };
        let mut query = self.render_query(&text, None)?;
        // SQL that does not parse is left for running it to report.
        let statement = one_query(&query.sql, query.settings.dialect).ok();
        let mut names = Vec::new();
        _ = visit_relations(&statement, |name| {
            names.push(dotted(name));
            ControlFlow::<()>::Continue(())
        });
        // The names of a query's own CTEs are no nodes.
        if let Some(Statement::Query(select)) = &statement {
            let ctes = select.with.iter().flat_map(|with| &with.cte_tables).collect_vec();
            let is_own = |name: &String| {
                ctes.iter().any(|cte| same_name(&cte.alias.name.value, name) && !reads(&cte.query, name))
            };
            names.retain(|name| !is_own(name));
        }
        let as_of = regex::Regex::new(r#"(?i)\bas_of\s*\(\s*['"]?([^'",]+)"#).expect("the pattern is valid");
        names.extend(as_of.captures_iter(&query.sql).map(|call| call[1].to_owned()));
        for name in names {
            let is_named = |node: &&Node| node.kind != Kind::Test && same_name(&node.name, &name);
            let is_known = query.relations.keys().any(|known| same_name(known, &name));
            if let Some(node) = self.nodes.iter().find(is_named).filter(|_| !is_known) {
                query.relations.insert(node.name.clone(), self.relation_of(node, &mut Trail::default())?);
            }
        }
        Ok(query)
    }

    /// Renders SQL that is not a node's own.
    pub(super) fn render_query(&self, template: &Text, this: Option<&Node>) -> Result<Query> {
        let job = Job {
            jinja: self.jinja.clone(),
            this: this.map(|node| node.handle.clone()),
            config: Default::default(),
            model: Default::default(),
            render: template.renderer(),
        };
        let rendered = job.run();
        let parents = rendered.parents.iter().map(|parent| &self.nodes[*parent]);
        self.bind(rendered.sql?, rendered.template, parents.chain(this), &mut Trail::default())
    }

    fn expand(&self, node: &Node, trail: &mut Trail) -> Result<Query> {
        let compiled = self.sound(node)?;
        if let Body::Table(_) | Body::Files(_) = node.body {
            let relations = [(node.handle.key(), Relation::Source(self.source(node)?.into()))].into();
            let sql = format!("select * from {}", node.handle.sql_name());
            return Ok(Query {
                label: node.to_string(),
                sql,
                template: None,
                settings: self.sql_settings().clone(),
                relations,
            });
        }
        if compiled.sql.is_empty() && compiled.template.is_none() {
            return Err(node.at.error(format!("{node} has no SQL")));
        }
        if let Some(off) = self.parents(node).find(|parent| !self.is_enabled(parent)) {
            return Err(self.at_mention(node, off).error(format!("{off} is disabled")));
        }
        if trail.contains(&node.index) {
            self.check_acyclic(node)?;
        }
        trail.push(node.index);
        let itself = Some(node).filter(|node| node.kind == Kind::Snapshot);
        let query = self.bind(compiled.sql.clone(), compiled.template.clone(), self.parents(node).chain(itself), trail);
        trail.pop();
        Ok(Query { label: node.to_string(), ..query? })
    }

    /// A node that is named only in Jinja, as in a `depends_on` hint, is not read.
    fn bind<'a>(
        &self,
        sql: String,
        template: Option<Template>,
        nodes: impl Iterator<Item = &'a Node>,
        trail: &mut Trail,
    ) -> Result<Query> {
        let mut relations = BTreeMap::new();
        for node in nodes.filter(|node| template.is_some() || mentions(&sql, &node.handle.sql_name())) {
            relations.insert(node.handle.key(), self.relation_of(node, trail)?);
        }
        Ok(Query { label: String::new(), sql, template, settings: self.sql_settings().clone(), relations })
    }

    fn relation_of(&self, node: &Node, trail: &mut Trail) -> Result<Relation> {
        // A cycle comes back here before there is a value, which `get_or_init` would wait for.
        let relation = node.relation.get().cloned().unwrap_or_else(|| match node.kind {
            Kind::Snapshot => self.table(node).map(Relation::Snapshot),
            Kind::Seed => Ok(Relation::Source(self.source(node)?.into())),
            _ => self.expand(node, trail).map(simplified),
        });
        node.relation.get_or_init(|| relation).clone()
    }

    fn check_acyclic(&self, node: &Node) -> Result<()> {
        if !self.upstream(node).contains(&node.index) {
            return Ok(());
        }
        let mut cycle = vec![node];
        while cycle.iter().map(|node| node.index).all_unique() {
            let leads_back = |parent: &&Node| self.upstream(parent).contains(&node.index);
            let Some(next) = self.parents(cycle[cycle.len() - 1]).find(leads_back) else { break };
            cycle.push(next);
        }
        let names = cycle.iter().map(|node| format!("`{}`", node.name)).join(" -> ");
        Err(self.at_mention(node, cycle.get(1).unwrap_or(&node)).error(format!("`ref` goes round in a cycle: {names}")))
    }

    /// The line on which one node names another.
    fn at_mention(&self, node: &Node, parent: &Node) -> At {
        let Body::Sql(template) = &node.body else { return node.at.clone() };
        let name = parent.fqn.last().unwrap_or(&parent.name);
        let found = ['\'', '"'].iter().find_map(|quote| template.text.find(&format!("{quote}{name}{quote}")));
        template.at_offset(found.unwrap_or(0))
    }
}

fn dotted(name: &ObjectName) -> String {
    name.0.iter().filter_map(|part| part.as_ident()).map(|part| &part.value).join(".")
}

fn reads(query: &ast::Query, table: &str) -> bool {
    let is_it = |name: &ObjectName| {
        if same_name(&dotted(name), table) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    visit_relations(query, is_it).is_break()
}

fn simplified(mut query: Query) -> Relation {
    let table = match one_query(&query.sql, query.settings.dialect) {
        Ok(Statement::Query(select)) if query.template.is_none() => passed_on(&select, &[]),
        _ => None,
    };
    // A seed gets dbt's types where SQL opens it.
    let is_seed =
        |name: &String| matches!(query.relations.get(name), Some(Relation::Source(source)) if source.is_dbt_seed);
    let table = table.filter(|name| !is_seed(name));
    table.and_then(|name| query.relations.remove(&name)).unwrap_or_else(|| Relation::Model(Arc::new(query)))
}

/// The table whose rows and columns a query gives unchanged, seen through CTEs and subqueries.
///
/// Each part is compared with the text of its plainest form, so that no clause, however exotic, goes unnoticed.
fn passed_on(query: &ast::Query, outer: &[&ast::Cte]) -> Option<String> {
    let with = query.with.as_ref().map(|with| format!("{with} ")).unwrap_or_default();
    if query.to_string() != format!("{with}{}", query.body) || query.with.as_ref().is_some_and(|with| with.recursive) {
        return None;
    }
    let ctes = outer.iter().copied().chain(query.with.iter().flat_map(|with| &with.cte_tables)).collect_vec();
    let select = match &*query.body {
        SetExpr::Query(inner) => return passed_on(inner, &ctes),
        SetExpr::Select(select) => select,
        _ => return None,
    };
    let from = &select.from.first()?.relation;
    let (plain, alias) = match from {
        TableFactor::Table { name, alias, .. } => (name.to_string(), alias),
        TableFactor::Derived { subquery, alias, .. } => (format!("({subquery})"), alias),
        _ => return None,
    };
    let renames_columns = alias.as_ref().is_some_and(|alias| !alias.columns.is_empty());
    let suffix = alias.as_ref().map(|alias| format!(" {alias}")).unwrap_or_default();
    let stars = [Some("*".to_owned()), alias.as_ref().map(|alias| format!("{}.*", alias.name))];
    if renames_columns
        || !stars.iter().flatten().any(|star| select.to_string() == format!("SELECT {star} FROM {plain}{suffix}"))
    {
        return None;
    }
    let name = match from {
        TableFactor::Derived { subquery, .. } => return passed_on(subquery, &ctes),
        TableFactor::Table { name, .. } => dotted(name),
        _ => return None,
    };
    match ctes.iter().rposition(|cte| same_name(&cte.alias.name.value, &name)) {
        Some(at) if ctes[at].alias.columns.is_empty() => passed_on(&ctes[at].query, &ctes[..at]),
        Some(_) => None,
        None => Some(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_passed_on(sql: &str) -> bool {
        let relations = [("s.t".to_owned(), Relation::Source(Box::default()))].into();
        matches!(
            simplified(Query { sql: sql.replace('$', r#""s"."t""#), relations, ..Query::default() }),
            Relation::Source(_)
        )
    }

    #[test]
    fn sql_that_changes_nothing_is_seen_through() {
        for sql in [
            "select * from $",
            "-- all of it\nSELECT *\nFROM $ AS o",
            "select o.* from $ o",
            "(select * from (select * from $) as inner_rows)",
            "with source as (select * from $), Final as (select * from source) select * from final",
        ] {
            assert!(is_passed_on(sql), "{sql}");
        }
    }

    #[test]
    fn any_other_clause_keeps_the_sql() {
        for sql in [
            "select * from $ where id > 0",
            "select distinct * from $",
            "select * exclude (id) from $",
            "select *, 1 from $",
            "select * from $ limit 1",
            "select * from $ order by id",
            "select * from $ qualify row_number() over (partition by id) = 1",
            "select * from $ as o(a, b)",
            "select * from $ a, $ b",
            "select * from $ a join $ b using (id)",
            "select * from $ tablesample (10 percent)",
            "select * from $ union all select * from $",
            "with x(a) as (select * from $) select * from x",
            "with x as (select * from $ where false) select * from x",
            "with x as (select * from $) select * from (with x as (select 1) select * from x)",
        ] {
            assert!(!is_passed_on(sql), "{sql}");
        }
    }
}
