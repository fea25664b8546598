//! Cutting SQL into tokens, with each warehouse's quotes and escapes.

use std::any::TypeId;

use datafusion::error::DataFusionError;
use datafusion::sql::sqlparser::ast::Expr;
use datafusion::sql::sqlparser::dialect as syntax;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::differs;
use crate::model::{Dialect, Error, Result};

pub fn syntax(dialect: Dialect) -> &'static dyn syntax::Dialect {
    match dialect {
        Dialect::Snowflake => &syntax::SnowflakeDialect,
        Dialect::Bigquery => &syntax::BigQueryDialect,
        Dialect::Postgres => &syntax::PostgreSqlDialect {},
        Dialect::Redshift => &syntax::RedshiftSqlDialect {},
        Dialect::Spark | Dialect::Databricks => &Spark,
        Dialect::Duckdb => &DuckDb,
        Dialect::Datafusion | Dialect::Common => &syntax::GenericDialect,
    }
}

pub fn syntax_error(error: impl Into<ParserError>) -> Error {
    DataFusionError::from(error.into()).into()
}

/// Parses the whole of some SQL as one `part`, such as an expression.
pub fn parse<T>(
    sql: &str,
    dialect: Dialect,
    part: impl Fn(&mut Parser<'static>) -> Result<T, ParserError>,
) -> Result<T> {
    let mut parser = Parser::new(syntax(dialect)).with_tokens_with_locations(tokenize(sql, dialect)?);
    let parsed = part(&mut parser).map_err(syntax_error)?;
    parser.expect_token(&Token::EOF).map_err(syntax_error)?;
    Ok(parsed)
}

pub fn tokenize(sql: &str, dialect: Dialect) -> Result<Vec<TokenWithSpan>> {
    let has_escapes =
        dialect.is_spark() || matches!(dialect, Dialect::Snowflake | Dialect::Bigquery | Dialect::Redshift);
    // sqlparser reads backslashes as MySQL does.
    let mut tokens = Tokenizer::new(syntax(dialect), sql)
        .with_unescape(!has_escapes)
        .tokenize_with_location()
        .map_err(syntax_error)?;
    for TokenWithSpan { token, .. } in &mut tokens {
        let unescaped = |text: &str, quote| {
            unescape(text, quote, dialect).ok_or_else(|| differs(dialect, format!("an escape in the string '{text}'")))
        };
        *token = Token::SingleQuotedString(match &mut *token {
            Token::SingleQuotedString(text) if dialect == Dialect::Common && text.contains('\\') => {
                return Err(differs(dialect, "a backslash in a string"));
            }
            _ if dialect == Dialect::Datafusion => continue,
            Token::Word(word) if has_escapes => {
                let quote = word.quote_style.map(String::from);
                word.value =
                    quote.map_or_else(|| word.value.clone(), |quote| word.value.replace(&quote.repeat(2), &quote));
                continue;
            }
            Token::SingleQuotedString(text) | Token::TripleSingleQuotedString(text) if has_escapes => {
                unescaped(text, '\'')?
            }
            Token::DoubleQuotedString(text) | Token::TripleDoubleQuotedString(text) if has_escapes => {
                unescaped(text, '"')?
            }
            Token::DollarQuotedString(text) => std::mem::take(&mut text.value),
            Token::EscapedStringLiteral(text)
            | Token::SingleQuotedRawStringLiteral(text)
            | Token::DoubleQuotedRawStringLiteral(text)
            | Token::TripleSingleQuotedRawStringLiteral(text)
            | Token::TripleDoubleQuotedRawStringLiteral(text) => std::mem::take(text),
            _ => continue,
        });
    }
    Ok(tokens)
}

/// sqlparser's own dialect for DuckDB lacks Postgres' order of operators, and takes `a = 1` in a call for a named argument.
#[derive(Debug)]
struct DuckDb;

macro_rules! supports {
    ($($feature:ident),*) => {
        $(fn $feature(&self) -> bool {
            true
        })*
    };
}

impl syntax::Dialect for DuckDb {
    fn dialect(&self) -> TypeId {
        TypeId::of::<syntax::GenericDialect>()
    }

    fn is_identifier_start(&self, letter: char) -> bool {
        syntax::DuckDbDialect.is_identifier_start(letter)
    }

    fn is_identifier_part(&self, letter: char) -> bool {
        syntax::DuckDbDialect.is_identifier_part(letter)
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        syntax::PostgreSqlDialect {}.get_next_precedence(parser)
    }

    fn prec_value(&self, precedence: syntax::Precedence) -> u8 {
        syntax::PostgreSqlDialect {}.prec_value(precedence)
    }

    supports!(
        supports_trailing_commas,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_window_function_null_treatment_arg,
        supports_select_wildcard_exclude,
        supports_select_wildcard_replace,
        supports_string_escape_constant,
        supports_comma_separated_trim,
        supports_from_first_select,
        supports_order_by_all,
        supports_dictionary_syntax,
        supports_nested_comments
    );
}

/// sqlparser's own dialect for Spark lacks escapes, raw strings and `interval '1 day'`.
#[derive(Debug)]
struct Spark;

impl syntax::Dialect for Spark {
    fn dialect(&self) -> TypeId {
        TypeId::of::<syntax::GenericDialect>()
    }

    fn parse_infix(&self, parser: &mut Parser, left: &Expr, precedence: u8) -> Option<Result<Expr, ParserError>> {
        syntax::SparkSqlDialect.parse_infix(parser, left, precedence)
    }

    fn is_delimited_identifier_start(&self, letter: char) -> bool {
        letter == '`'
    }

    fn is_identifier_start(&self, letter: char) -> bool {
        letter.is_alphabetic() || letter == '_'
    }

    fn is_identifier_part(&self, letter: char) -> bool {
        letter.is_alphanumeric() || letter == '_'
    }

    supports!(
        supports_string_literal_backslash_escape,
        supports_nested_comments,
        supports_filter_during_aggregation,
        supports_group_by_expr,
        supports_lambda_functions,
        supports_select_wildcard_except,
        supports_struct_literal,
        supports_values_as_table_factor,
        supports_bang_not_operator,
        supports_cte_without_as,
        supports_numeric_prefix
    );
}

fn unescape(written: &str, quote: char, dialect: Dialect) -> Option<String> {
    let mut text = String::new();
    let mut letters = written.chars().peekable();
    while let Some(letter) = letters.next() {
        if letter != '\\' {
            letters.next_if(|next| letter == quote && *next == quote);
            text.push(letter);
            continue;
        }
        let escaped = letters.next()?;
        let mut code =
            |digits| char::from_u32(u32::from_str_radix(&letters.by_ref().take(digits).collect::<String>(), 16).ok()?);
        let meant = match escaped {
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'b' => '\u{8}',
            'u' if dialect != Dialect::Redshift => code(4)?,
            'x' if matches!(dialect, Dialect::Snowflake | Dialect::Bigquery) => code(2)?,
            '%' | '_' if dialect.is_spark() => {
                text.push('\\');
                escaped
            }
            '0'..='7' | 'a' | 'f' | 'v' | 'u' | 'U' | 'x' | 'Z' => return None,
            _ if dialect == Dialect::Bigquery && !"\\?\"'`".contains(escaped) => return None,
            _ => escaped,
        };
        text.push(meant);
    }
    Some(text)
}
