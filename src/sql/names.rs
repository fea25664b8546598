//! Parsing a query so that its names match without regard to letter case, yet keep their spelling in results.
//!
//! DataFusion either folds names to lower case or compares them exactly. So it is told to compare exactly, and each
//! name is given one spelling, in the SQL and in the tables: that of an alias, else of a column, else the first met.

use std::collections::HashMap;
use std::convert::Infallible;
use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Fields};
use datafusion::error::DataFusionError;
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{self, Ident, ObjectName, SelectItem, TableFactor, VisitMut, VisitorMut};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use itertools::Itertools;

use crate::model::{Error, Result, normal_name, same_name};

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
pub fn parse(sql: &str, tables: &[&str], columns: &Fields) -> Result<(Statement, Spellings)> {
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| DataFusionError::from(ParserError::from(error)))?;
    let mut spellings = Spellings::default();
    _ = one_query(tokens.clone())?.visit(&mut spellings);
    spellings.learn_fields(columns);
    tables.iter().for_each(|table| _ = spellings.learn(table));
    for token in &mut tokens {
        if let Token::Word(word) = &mut token.token {
            word.value = spellings.learn(&word.value).to_owned();
        }
    }
    let mut query = one_query(tokens)?;
    _ = query.visit(&mut TableNames { tables, spellings: &spellings });
    Ok((Statement::Statement(query), spellings))
}

/// The names in FROM that are no calls of table functions, in order.
pub fn tables_read(statement: &Statement) -> Vec<String> {
    struct Tables(Vec<String>);
    impl ast::Visitor for Tables {
        type Break = Infallible;

        fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<Infallible> {
            if let TableFactor::Table { name, args: None, .. } = factor {
                self.0.extend(name.0.last().and_then(|part| part.as_ident()).map(|part| part.value.clone()));
            }
            ControlFlow::Continue(())
        }
    }
    let mut tables = Tables(Vec::new());
    if let Statement::Statement(query) = statement {
        _ = ast::Visit::visit(query, &mut tables);
    }
    tables.0
}

/// Whether a query does more with a name than select or exclude it. One that does not parse may.
pub fn computes_with(sql: &str, column: &str) -> bool {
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
    let tokens = Tokenizer::new(&GenericDialect, sql).tokenize_with_location();
    let Some(query) = tokens.ok().and_then(|tokens| one_query(tokens).ok()) else { return true };
    let mut uses = Uses(column, 0);
    _ = ast::Visit::visit(&query, &mut uses);
    uses.1 > 0
}

fn one_query(tokens: Vec<TokenWithSpan>) -> Result<Box<ast::Statement>> {
    match DFParserBuilder::new(tokens).build()?.parse_statements()?.into_iter().exactly_one() {
        Ok(Statement::Statement(statement)) if matches!(*statement, ast::Statement::Query(_)) => Ok(statement),
        _ => Err(not_a_query()),
    }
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
