//! Parsing a query so that its names match without regard to letter case, yet keep their spelling in results.
//!
//! DataFusion either folds names to lower case or compares them exactly. So it is told to compare exactly, and each
//! name is given one spelling, in the SQL and in the tables: that of an alias, else of a column, else the first met.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Fields};
use datafusion::sql::sqlparser::ast::{self, Ident, ObjectName, SelectItem, TableFactor, VisitMut, VisitorMut};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use itertools::Itertools;

use super::dialect::tokens::{syntax, syntax_error, tokenize};
use crate::model::{Dialect, Error, Result, normal_name, same_name};

/// The table function that gives a snapshot's rows at a moment.
pub const AS_OF: &str = "as_of";

/// The one spelling of each name.
#[derive(Debug, Default)]
pub struct Spellings(HashMap<String, String>);

impl Spellings {
    /// The spelling of `name`, which it sets if it is new.
    fn learn(&mut self, name: &str) -> &str {
        self.0.entry(normal_name(name)).or_insert_with(|| name.to_owned())
    }

    fn learn_fields(&mut self, fields: &Fields) {
        fields.iter().for_each(|field| _ = self.learn(field.name()));
        for field in fields {
            match field.data_type() {
                DataType::Struct(children) => self.learn_fields(children),
                DataType::List(item) => self.learn_fields(&[item.clone()].into()),
                _ => {}
            }
        }
    }

    pub fn of<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.get(&normal_name(name)).map_or(name, String::as_str)
    }
}

/// Parses one query over `tables`, which together have `columns`. Any other statement is refused.
pub fn parse(sql: &str, dialect: Dialect, tables: &[&str], columns: &Fields) -> Result<(ast::Statement, Spellings)> {
    let mut tokens = tokenize(sql, dialect)?;
    let mut spellings = Spellings::default();
    _ = query_of(tokens.clone(), dialect)?.visit(&mut spellings);
    spellings.learn_fields(columns);
    tables.iter().for_each(|table| _ = spellings.learn(table));
    // The keys in `payload:user.Id` are data.
    let mut in_json_path = false;
    for token in &mut tokens {
        match &mut token.token {
            Token::Word(word) if !in_json_path => word.value = spellings.learn(&word.value).to_owned(),
            Token::Word(_) | Token::Period | Token::LBracket | Token::Number(..) | Token::RBracket => {}
            other => in_json_path = *other == Token::Colon && dialect == Dialect::Snowflake,
        }
    }
    let mut query = query_of(tokens, dialect)?;
    _ = query.visit(&mut TableNames { tables, spellings: &spellings });
    Ok((query, spellings))
}

/// Whether SQL holds a name anywhere but on a line that is a comment.
pub fn mentions(sql: &str, name: &str) -> bool {
    sql.lines().any(|line| line.contains(name) && !line.trim_start().starts_with("--"))
}

/// Whether a query does more with a name than select or exclude it. One that does not parse may.
pub fn computes_with(sql: &str, dialect: Dialect, column: &str) -> bool {
    /// Counts the mentions of the column that are not a whole item of a SELECT.
    struct Uses<'a>(&'a str, isize);
    impl Uses<'_> {
        fn is_it(&self, expression: &ast::Expr) -> bool {
            match expression {
                ast::Expr::Identifier(name) => same_name(&name.value, self.0),
                ast::Expr::CompoundIdentifier(parts) => parts.iter().any(|part| same_name(&part.value, self.0)),
                _ => false,
            }
        }
    }
    impl ast::Visitor for Uses<'_> {
        type Break = Infallible;

        fn pre_visit_expr(&mut self, expression: &ast::Expr) -> ControlFlow<Infallible> {
            self.1 += isize::from(self.is_it(expression));
            ControlFlow::Continue(())
        }

        fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<Infallible> {
            for item in &select.projection {
                self.1 += match item {
                    SelectItem::UnnamedExpr(expression) => -isize::from(self.is_it(expression)),
                    SelectItem::ExprWithAlias { expr, alias } if same_name(&alias.value, self.0) => {
                        if self.is_it(expr) { -1 } else { 1 }
                    }
                    _ => 0,
                };
            }
            ControlFlow::Continue(())
        }
    }
    let Ok(query) = one_query(sql, dialect) else { return true };
    let mut uses = Uses(column, 0);
    _ = ast::Visit::visit(&query, &mut uses);
    uses.1 > 0
}

pub fn one_query(sql: &str, dialect: Dialect) -> Result<ast::Statement> {
    query_of(tokenize(sql, dialect)?, dialect)
}

fn query_of(tokens: Vec<TokenWithSpan>, dialect: Dialect) -> Result<ast::Statement> {
    let first_word =
        tokens.iter().find_map(|token| if let Token::Word(word) = &token.token { Some(word) } else { None });
    if first_word.is_some_and(|word| ["copy", "create", "explain"].iter().any(|other| same_name(other, &word.value))) {
        return Err(not_a_query());
    }
    let statements = Parser::new(syntax(dialect)).with_tokens_with_locations(tokens).parse_statements();
    let statement = statements.map_err(syntax_error)?.into_iter().exactly_one().ok();
    statement.filter(|statement| matches!(statement, ast::Statement::Query(_))).ok_or_else(not_a_query)
}

pub fn not_a_query() -> Error {
    Error::config("the SQL must be one query").hint("write a single `SELECT`; lakesnap's SQL only reads")
}

/// Learns the aliases of a query.
impl VisitorMut for Spellings {
    type Break = Infallible;

    fn pre_visit_select(&mut self, select: &mut ast::Select) -> ControlFlow<Infallible> {
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { alias, .. } = item {
                self.learn(&alias.value);
            }
        }
        ControlFlow::Continue(())
    }
}

/// Makes `shop.orders` the one name that its table has, and the table in `as_of(orders, ...)` a text argument.
/// Either is then known as `orders`, unless it has an alias.
struct TableNames<'a> {
    tables: &'a [&'a str],
    spellings: &'a Spellings,
}

impl VisitorMut for TableNames<'_> {
    type Break = Infallible;

    fn pre_visit_table_factor(&mut self, factor: &mut TableFactor) -> ControlFlow<Infallible> {
        let TableFactor::Table { name, alias, args, .. } = factor else { return ControlFlow::Continue(()) };
        let parts: Vec<Ident> = name.0.iter().filter_map(|part| part.as_ident().cloned()).collect();
        let dotted = joined(&parts);
        let mut known_as = None;
        if let Some(args) = args {
            // Unlike other functions, those in FROM are looked up exactly.
            *name = ObjectName::from(vec![Ident::new(normal_name(&dotted))]);
            if let Some(ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(first))) = args.args.first_mut()
                && let Some(table) = name_parts(first)
                && same_name(&dotted, AS_OF)
            {
                *first = ast::Expr::value(ast::Value::SingleQuotedString(joined(&table)));
                known_as = table.last().cloned();
            }
        } else if parts.len() > 1 && self.tables.iter().any(|table| same_name(table, &dotted)) {
            *name = ObjectName::from(vec![Ident::with_quote('"', self.spellings.of(&dotted))]);
            known_as = parts.last().cloned();
        }
        if let (None, Some(name)) = (&alias, known_as) {
            *alias = Some(ast::TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        }
        ControlFlow::Continue(())
    }
}

/// The parts of an argument that is a name. One that `ref()` rendered has two.
fn name_parts(argument: &ast::Expr) -> Option<Vec<Ident>> {
    match argument {
        ast::Expr::Identifier(name) => Some(vec![name.clone()]),
        ast::Expr::CompoundIdentifier(parts) => Some(parts.clone()),
        _ => None,
    }
}

fn joined(parts: &[Ident]) -> String {
    parts.iter().map(|part| &part.value).join(".")
}
