//! The clauses of a SELECT: what their names mean, and which of them DataFusion would pass over or get wrong.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Distinct, Expr, Function, FunctionArgumentClause, FunctionArguments, GroupByExpr, Ident,
    NamedWindowExpr, OrderByExpr, OrderByKind, Query, Select, SelectItem, SetExpr, SetOperator, SetQuantifier,
    TableFactor, Value, VisitMut, VisitorMut, WindowFrame, WindowFrameBound, WindowFrameUnits, WindowType,
};
use datafusion::sql::sqlparser::parser::Parser;

use super::desugar::binary;
use super::translate::rewrite;
use super::{call, differs, literal_text, name_of, number, take, tokens};
use crate::model::{Dialect, Error, Result, normal_name, same_name};
use crate::sql::names::AS_OF;
use crate::sql::planner::OR_ALIAS;

pub fn check_query(query: &mut Query, dialect: Dialect) -> Result<()> {
    if let Some(OrderByKind::Expressions(terms)) = query.order_by.as_mut().map(|order| &mut order.kind) {
        let distinct_on = query.body.as_select().filter(|select| matches!(select.distinct, Some(Distinct::On(_))));
        distinct_on
            .inspect(|select| terms.iter_mut().for_each(|term| resolve_output(&mut term.expr, &select.projection)));
        // Without these the order decides no row's value.
        if query.limit_clause.is_some() || distinct_on.is_some() {
            check_null_order(terms, dialect)?;
        }
    }
    check_set_operations(&query.body, dialect)
}

fn check_set_operations(body: &SetExpr, dialect: Dialect) -> Result<()> {
    let mut bodies = vec![body];
    while let Some(body) = bodies.pop() {
        let SetExpr::SetOperation { left, op, set_quantifier, right } = body else { continue };
        // DataFusion keeps or drops all copies of a row alike.
        if *op != SetOperator::Union && *set_quantifier == SetQuantifier::All && dialect != Dialect::Datafusion {
            return Err(differs(dialect, format!("`{op} ALL`")));
        }
        bodies.extend([&**left, &**right]);
    }
    Ok(())
}

fn check_null_order(terms: &[OrderByExpr], dialect: Dialect) -> Result<()> {
    match terms.iter().find(|term| dialect == Dialect::Common && term.options.nulls_first.is_none()) {
        Some(term) => Err(differs(dialect, format!("`order by {term}` without `nulls first` or `nulls last`"))),
        None => Ok(()),
    }
}

pub fn check_table(factor: &TableFactor, dialect: Dialect) -> Result<()> {
    let is_offered = match factor {
        TableFactor::Table { sample: Some(_), .. }
        | TableFactor::Table { version: Some(_), .. }
        | TableFactor::Derived { sample: Some(_), .. } => false,
        _ if dialect == Dialect::Datafusion => true,
        TableFactor::Table { name, args: Some(_), .. } => same_name(&name.to_string(), AS_OF),
        TableFactor::Table { json_path, .. } => json_path.is_none(),
        TableFactor::Derived { lateral, .. } => !lateral,
        TableFactor::NestedJoin { .. } => true,
        _ => false,
    };
    let shown = match factor {
        _ if is_offered => return Ok(()),
        TableFactor::Pivot { .. } => "PIVOT".to_owned(),
        TableFactor::Unpivot { .. } => "UNPIVOT".to_owned(),
        _ => factor.to_string(),
    };
    Err(differs(dialect, format!("`{}` in FROM", console::truncate_str(&shown, 80, "..."))))
}

pub fn settle_window(function: &mut Function, name: &str, dialect: Dialect) -> Result<()> {
    check_null_order(&function.within_group, dialect)?;
    if let FunctionArguments::List(list) = &function.args
        && let [FunctionArgumentClause::OrderBy(terms)] = list.clauses.as_slice()
    {
        check_null_order(terms, dialect)?;
    }
    let picks_from_frame = ["first_value", "last_value", "nth_value"].contains(&name);
    let spec = match &mut function.over {
        Some(WindowType::WindowSpec(spec)) => spec,
        Some(WindowType::NamedWindow(_)) if picks_from_frame && dialect == Dialect::Snowflake => {
            return Err(differs(dialect, format!("`{name}` over a named window")));
        }
        _ => return Ok(()),
    };
    check_null_order(&spec.order_by, dialect)?;
    match dialect {
        _ if !picks_from_frame || spec.window_frame.is_some() => {}
        Dialect::Snowflake => {
            let start_bound = WindowFrameBound::Preceding(None);
            let end_bound = Some(WindowFrameBound::Following(None));
            spec.window_frame = Some(WindowFrame { units: WindowFrameUnits::Rows, start_bound, end_bound });
        }
        Dialect::Common => return Err(differs(dialect, format!("`{name}` without a frame"))),
        _ => {}
    }
    Ok(())
}

/// sqlparser reads `a is distinct from b and c` as `a is distinct from (b and c)`.
pub fn regroup_distinct_from(node: &mut Expr) {
    let (Expr::IsDistinctFrom(_, right) | Expr::IsNotDistinctFrom(_, right)) = node else { return };
    if let Expr::BinaryOp { left, op: op @ (BinaryOperator::And | BinaryOperator::Or), right: rest } = &mut **right {
        let op = op.clone();
        let rest = take(rest);
        **right = take(left);
        *node = binary(take(node), op, rest);
    }
}

/// Replaces a position in the SELECT list, or an alias, with its expression.
fn resolve_output(term: &mut Expr, projection: &[SelectItem]) {
    let position = literal_text(term).and_then(|digits| digits.parse::<usize>().ok()?.checked_sub(1));
    let mut before_wildcards = projection.iter().map_while(|item| match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    });
    let by_alias = projection.iter().find_map(|item| match (item, &*term) {
        (SelectItem::ExprWithAlias { expr, alias }, Expr::Identifier(name)) if alias.value == name.value => Some(expr),
        _ => None,
    });
    let found = position.and_then(|position| before_wildcards.nth(position)).or(by_alias).cloned();
    found.into_iter().for_each(|found| *term = found);
}

pub fn before_expressions(select: &mut Select, dialect: Dialect) -> Result<()> {
    if let Some(Distinct::On(terms)) = &mut select.distinct {
        terms.iter_mut().for_each(|term| resolve_output(term, &select.projection));
        if let Some(constant) = terms.iter().find(|term| literal_text(term).is_some()) {
            return Err(Error::config(format!("`distinct on ({constant})` is not the position of a listed column")));
        }
    }
    if dialect == Dialect::Datafusion {
        return Ok(());
    }
    if select.value_table_mode.is_some() || !select.connect_by.is_empty() || select.exclude.is_some() {
        return Err(differs(dialect, "this form of SELECT"));
    }
    for window in &select.named_window {
        if let NamedWindowExpr::WindowSpec(spec) = &window.1 {
            check_null_order(&spec.order_by, dialect)?;
        }
    }
    // In BigQuery an alias hides a column of its name.
    if let (GroupByExpr::Expressions(terms, _), Dialect::Bigquery) = (&mut select.group_by, dialect) {
        let names = terms.iter_mut().filter(|term| matches!(term, Expr::Identifier(_)));
        names.for_each(|name| resolve_output(name, &select.projection));
    }
    name_columns(&mut select.projection, dialect);
    Ok(())
}

/// Translation would otherwise show in the names of columns that have no alias.
fn name_columns(projection: &mut [SelectItem], dialect: Dialect) {
    let mut taken = HashSet::new();
    for item in projection {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        let name = column_name(expr, dialect).unwrap_or_else(|| expr.to_string());
        let is_column = matches!(expr, Expr::Identifier(_));
        let mut names = (1..).map(|copy| if copy == 1 { name.clone() } else { format!("{name}_{copy}") });
        let free = names.find(|name| taken.insert(normal_name(name))).unwrap_or_default();
        if !is_column || free != name {
            *item = SelectItem::ExprWithAlias { expr: take(expr), alias: Ident::with_quote('"', free) };
        }
    }
}

fn column_name(expr: &Expr, dialect: Dialect) -> Option<String> {
    let is_postgres = matches!(dialect, Dialect::Postgres | Dialect::Redshift);
    match expr {
        Expr::Identifier(name) => Some(name.value.clone()),
        Expr::CompoundIdentifier(path) => path.last().map(|name| name.value.clone()),
        Expr::CompoundFieldAccess { access_chain, .. } => match access_chain.last()? {
            ast::AccessExpr::Dot(field) => column_name(field, dialect),
            ast::AccessExpr::Subscript(_) => None,
        },
        Expr::Nested(inner) => column_name(inner, dialect),
        Expr::Cast { expr, .. } if is_postgres || dialect.is_spark() => column_name(expr, dialect),
        Expr::Function(function) if is_postgres => Some(name_of(function)),
        _ => None,
    }
}

pub fn after_expressions(select: &mut Select, dialect: Dialect) -> Result<()> {
    let has_lateral_aliases = !matches!(dialect, Dialect::Bigquery | Dialect::Postgres | Dialect::Datafusion);
    let mut aliases = Vec::new();
    for item in &mut select.projection {
        let (SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }) = item else { continue };
        outside_subqueries(expr, |node| match node {
            // Spark gives false where SQL gives NULL, which is all one to a CASE.
            Expr::Case { conditions, .. } => {
                conditions.iter_mut().try_for_each(|case| count_instead(&mut case.condition))
            }
            Expr::InSubquery { .. } if dialect.is_spark() || dialect == Dialect::Common => Ok(()),
            _ => count_instead(node),
        })?;
        if has_lateral_aliases {
            let name = if let Expr::Identifier(name) = expr { Some(name.clone()) } else { None };
            use_aliases(expr, &aliases)?;
            if let (SelectItem::UnnamedExpr(expr @ Expr::BinaryOp { .. }), Some(alias)) = (&mut *item, name) {
                *item = SelectItem::ExprWithAlias { expr: take(expr), alias };
            } else if let SelectItem::ExprWithAlias { expr, alias } = item {
                aliases.push((alias.value.clone(), expr.clone()));
            }
        }
    }
    match &mut select.selection {
        Some(condition) if !dialect.is_spark() => use_aliases(condition, &aliases),
        _ => Ok(()),
    }
}

/// Lets a name stand for an earlier alias's expression, where no column has that name.
fn use_aliases(expr: &mut Expr, aliases: &[(String, Expr)]) -> Result<()> {
    outside_subqueries(expr, |node| {
        if let Expr::Identifier(name) = node
            && let Some((_, aliased)) = aliases.iter().find(|(alias, _)| *alias == name.value)
        {
            *node = binary(take(node), BinaryOperator::Custom(OR_ALIAS.to_owned()), aliased.clone());
        }
        Ok(())
    })
}

/// DataFusion runs IN and EXISTS over a subquery only in a filter, and a subquery that counts anywhere.
fn count_instead(node: &mut Expr) -> Result<()> {
    let (template, subject, subquery, negated) = match node {
        Expr::Exists { subquery, negated } if let Some(counting) = counting(subquery) => {
            let comparison = if *negated { BinaryOperator::Eq } else { BinaryOperator::Gt };
            *node = binary(Expr::Subquery(counting.into()), comparison, number(0));
            return Ok(());
        }
        Expr::Exists { subquery, negated } => {
            ("(select count(*) from (select 1) as found) > 0", None, subquery, *negated)
        }
        Expr::InSubquery { expr, subquery, negated } => (
            "case when (select count(*) from (select 1) as found(\"#value\") where \"#value\" = ?) > 0 then true
                  when (select count(*) from (select 1) as found(\"#value\") where \"#value\" is null) > 0 then null
                  when ? is null and (select count(*) from (select 1) as found) > 0 then null
                  else false end",
            Some(take(expr)),
            subquery,
            *negated,
        ),
        _ => return Ok(()),
    };
    struct Fill<'a>(&'a Query);
    impl VisitorMut for Fill<'_> {
        type Break = ();

        fn post_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<()> {
            if let TableFactor::Derived { subquery, .. } = factor {
                **subquery = self.0.clone();
            }
            ControlFlow::Continue(())
        }
    }
    let text = if negated { format!("not ({template})") } else { template.to_owned() };
    let mut counted = tokens::parse(&text, Dialect::Datafusion, Parser::parse_expr)?;
    _ = counted.visit(&mut Fill(subquery));
    rewrite(&mut counted, |inner| {
        if matches!(inner, Expr::Value(value) if matches!(value.value, Value::Placeholder(_))) {
            *inner = subject.clone().unwrap_or(Expr::value(Value::Null));
        }
        Ok(())
    })?;
    *node = counted;
    Ok(())
}

/// A query that only filters, made to count its rows. DataFusion loses an outer column under the alias of a subquery.
fn counting(query: &Query) -> Option<Query> {
    let mut counting = query.clone();
    let SetExpr::Select(select) = &mut *counting.body else { return None };
    let is_plain = |item: &SelectItem| {
        matches!(
            item,
            SelectItem::Wildcard(_)
                | SelectItem::ExprWithAlias { expr: Expr::Value(_), .. }
                | SelectItem::UnnamedExpr(Expr::Value(_))
        )
    };
    let is_ungrouped = select.group_by == GroupByExpr::Expressions(Vec::new(), Vec::new()) && select.having.is_none();
    let only_filters =
        is_ungrouped && select.qualify.is_none() && query.limit_clause.is_none() && query.order_by.is_none();
    let only_filters = only_filters && select.projection.iter().all(is_plain);
    select.projection = vec![SelectItem::UnnamedExpr(call("count", [number(1)]))];
    only_filters.then_some(counting)
}

/// Visits each expression after those within it, but not those of a subquery.
fn outside_subqueries(expr: &mut Expr, change: impl FnMut(&mut Expr) -> Result<()>) -> Result<()> {
    struct Outside<F> {
        depth: usize,
        change: F,
    }
    impl<F: FnMut(&mut Expr) -> Result<()>> VisitorMut for Outside<F> {
        type Break = Error;

        fn pre_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
            self.depth += 1;
            ControlFlow::Continue(())
        }

        fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Error> {
            self.depth -= 1;
            ControlFlow::Continue(())
        }

        fn post_visit_expr(&mut self, node: &mut Expr) -> ControlFlow<Error> {
            let changed = if self.depth == 0 { (self.change)(node) } else { Ok(()) };
            changed.map_or_else(ControlFlow::Break, ControlFlow::Continue)
        }
    }
    expr.visit(&mut Outside { depth: 0, change }).break_value().map_or(Ok(()), Err)
}
