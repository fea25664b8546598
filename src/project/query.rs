//! Joining a node's SQL to what it reads, and seeing through SQL that only passes a table on.

use std::collections::BTreeMap;

use datafusion::common::TableReference;
use datafusion::sql::parser::DFParser;
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::ast::{self, SetExpr, Statement, TableFactor};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use itertools::Itertools;

use super::files::{At, Text};
use super::jinja::Scope;
use super::node::Body;
use super::{Kind, Node, Project};
use crate::model::{Error, Query, Relation, Result, same_name};

/// Every use of a model holds a copy of its query, so models that share parents multiply.
const MAX_EXPANSIONS: usize = 10_000;

/// The nodes between the one asked for and the one in hand.
#[derive(Default)]
struct Trail<'a> {
    nodes: Vec<&'a Node>,
    expansions: usize,
}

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
        let statements = DFParser::parse_sql(&query.sql).unwrap_or_default();
        let tables = statements.iter().flat_map(|statement| resolve_table_references(statement, true));
        let mut names = tables.flat_map(|(tables, _)| tables).map(|table| table.to_string()).collect_vec();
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
        let scope = Scope::new(&self.jinja, this.map(|node| node.handle.clone()));
        let sql = scope.render(template)?;
        let parents = scope.parents.lock().iter().map(|parent| &self.nodes[*parent]).collect_vec();
        self.bind(sql, parents.into_iter().chain(this), &mut Trail::default())
    }

    fn expand<'a>(&'a self, node: &'a Node, trail: &mut Trail<'a>) -> Result<Query> {
        let compiled = self.sound(node)?;
        if let Body::Table(_) | Body::Files(_) = node.body {
            let relations = [(node.handle.key(), Relation::Source(self.source(node)?.into()))].into();
            return Ok(Query { sql: format!("select * from {}", node.handle.sql_name()), relations });
        }
        if compiled.sql.is_empty() {
            return Err(node.at.error(format!("{node} has no SQL")));
        }
        if let Some(off) = self.parents(node).find(|parent| !self.is_enabled(parent)) {
            return Err(self.at_mention(node, off).error(format!("{off} is disabled")));
        }
        trail.expansions += 1;
        if trail.nodes.iter().any(|earlier| earlier.index == node.index) || trail.expansions > MAX_EXPANSIONS {
            self.check_acyclic(node)?;
            return Err(Error::config(format!("the models that it reads are used over {MAX_EXPANSIONS} times in all")));
        }
        trail.nodes.push(node);
        let itself = Some(node).filter(|node| node.kind == Kind::Snapshot);
        let query = self.bind(compiled.sql.clone(), self.parents(node).chain(itself), trail);
        trail.nodes.pop();
        query
    }

    /// A node that is named only in Jinja, as in a `depends_on` hint, is not read.
    fn bind<'a>(&'a self, sql: String, nodes: impl Iterator<Item = &'a Node>, trail: &mut Trail<'a>) -> Result<Query> {
        let mut relations = BTreeMap::new();
        for node in nodes.filter(|node| mentions(&sql, &node.handle.sql_name())) {
            relations.insert(node.handle.key(), self.relation_of(node, trail)?);
        }
        Ok(Query { sql, relations })
    }

    fn relation_of<'a>(&'a self, node: &'a Node, trail: &mut Trail<'a>) -> Result<Relation> {
        match node.kind {
            Kind::Snapshot => self.table(node).map(Relation::Snapshot),
            _ => self.expand(node, trail).map(simplified),
        }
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

/// Whether SQL holds a name anywhere but on a line that is a comment.
fn mentions(sql: &str, name: &str) -> bool {
    sql.lines().any(|line| line.contains(name) && !line.trim_start().starts_with("--"))
}

fn simplified(mut query: Query) -> Relation {
    let statements = Parser::parse_sql(&GenericDialect, &query.sql).unwrap_or_default();
    let table = if let [Statement::Query(select)] = statements.as_slice() { passed_on(select, &[]) } else { None };
    table.and_then(|name| query.relations.remove(&name)).unwrap_or(Relation::Model(query))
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
    if let TableFactor::Derived { subquery, .. } = from {
        return passed_on(subquery, &ctes);
    }
    let name = TableReference::parse_str(&plain).to_string();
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
        matches!(simplified(Query { sql: sql.replace('$', r#""s"."t""#), relations }), Relation::Source(_))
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
