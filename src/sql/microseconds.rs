//! Keeping times in microseconds.
//!
//! DataFusion compares a time with text, a date or `now()` in nanoseconds, which end in the year 2262. Histories
//! hold `9999-12-31`.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Union, Values, cast, try_cast};
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::optimizer::{Analyzer, AnalyzerRule};

/// DataFusion's own rules, then ours, then coercion again to settle what ours changed.
pub fn analyzer_rules() -> Vec<Arc<dyn AnalyzerRule + Send + Sync>> {
    let mut rules = Analyzer::new().rules;
    rules.push(Arc::new(ToMicros));
    rules.push(Arc::new(TypeCoercion::new()));
    rules.push(Arc::new(super::dialect::Corrections));
    rules
}

#[derive(Debug)]
struct ToMicros;

impl AnalyzerRule for ToMicros {
    fn name(&self) -> &str {
        "to_micros"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewritten = plan.transform_up_with_subqueries(|plan| {
            let plan = match plan {
                // These two keep the schema that they were first given.
                LogicalPlan::Values(values) => return values_in_micros(values).map(Transformed::yes),
                LogicalPlan::Union(union) => LogicalPlan::Union(Union::try_new_with_loose_types(union.inputs)?),
                other => other,
            };
            let schema = merge_schema(&plan.inputs());
            let names = NamePreserver::new(&plan);
            let plan = plan.map_expressions(|expr| {
                let name = names.save(&expr);
                Ok(expr.transform_up(|expr| Ok(in_micros(expr, &schema)))?.update_data(|expr| name.restore(expr)))
            })?;
            Ok(Transformed::yes(plan.data.recompute_schema()?))
        });
        Ok(rewritten?.data)
    }
}

/// The same change for a lone expression that has been coerced.
pub fn expression_in_micros(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    Ok(expr.transform_up(|expr| Ok(in_micros(expr, schema)))?.data)
}

/// Casts and functions are where nanoseconds come from.
fn in_micros(expr: Expr, schema: &DFSchema) -> Transformed<Expr> {
    let may_be_nanos = matches!(expr, Expr::Cast(_) | Expr::TryCast(_) | Expr::ScalarFunction(_));
    let Some(Ok(DataType::Timestamp(TimeUnit::Nanosecond, zone))) = may_be_nanos.then(|| expr.get_type(schema)) else {
        return Transformed::no(expr);
    };
    let micros = DataType::Timestamp(TimeUnit::Microsecond, zone);
    Transformed::yes(match expr {
        Expr::Cast(inner) => cast(*inner.expr, micros),
        Expr::TryCast(inner) => try_cast(*inner.expr, micros),
        function => cast(function, micros),
    })
}

fn values_in_micros(Values { schema, mut values }: Values) -> Result<LogicalPlan> {
    let mut fields = Vec::new();
    for (column, (table, field)) in schema.iter().enumerate() {
        let mut field = field.as_ref().clone();
        if let DataType::Timestamp(TimeUnit::Nanosecond, zone) = field.data_type() {
            field.set_data_type(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()));
            for row in &mut values {
                let value = std::mem::take(&mut row[column]).transform_up(|expr| Ok(in_micros(expr, &schema)))?;
                row[column] = cast(value.data, field.data_type().clone());
            }
        }
        fields.push((table.cloned(), Arc::new(field)));
    }
    let schema = Arc::new(DFSchema::new_with_metadata(fields, schema.metadata().clone())?);
    Ok(LogicalPlan::Values(Values { schema, values }))
}
