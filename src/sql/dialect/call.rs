//! A call of a dialect's function, whose definition is chosen by the types of its arguments.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::sql::sqlparser::ast::{Expr, Ident};
use itertools::Itertools;
use parking_lot::Mutex;

use super::definitions::{self, Definition};
use super::parameters::{Fit, Kind};
use super::types::{Operand, Purpose, UNTYPED, common_type, describe};
use super::{Translation, differs, literal_text};
use crate::model::{Dialect, Result};
use crate::sql::planner::{Planner, physical};
use crate::sql::primitives::cast::{exactly, implicitly};
use crate::sql::primitives::{ANY_ARGUMENTS, over_arrays};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    dialect: Dialect,
    name: String,
    /// The name and the literals, by which DataFusion tells one call from another.
    label: String,
    /// The arguments that are written as literals. Once DataFusion has folded constants, it cannot tell them.
    literals: Vec<Option<Expr>>,
}

/// A definition's body, compiled for one list of types.
pub struct Program {
    /// The position of each argument that is not written into the body.
    positions: Vec<usize>,
    /// Those arguments, once they are converted.
    inputs: SchemaRef,
    body: Arc<dyn PhysicalExpr>,
    result: DataType,
}

impl Call {
    pub fn new(dialect: Dialect, name: &str, literals: Vec<Option<Expr>>) -> Self {
        let written = literals.iter().map(|literal| format!("{:?}", literal.as_ref().map(Expr::to_string))).join(",");
        Self { dialect, name: name.to_owned(), label: format!("{name}<{written}>"), literals }
    }

    pub fn program(&self, types: &[DataType]) -> Result<Arc<Program>> {
        type Programs = HashMap<(Call, Vec<DataType>), Result<Arc<Program>>>;
        // DataFusion asks for a call's type at every step of planning, and has no place to keep what it was told.
        static PROGRAMS: LazyLock<Mutex<Programs>> = LazyLock::new(Mutex::default);
        let key = (self.clone(), types.to_vec());
        let known = PROGRAMS.lock().get(&key).cloned();
        known.unwrap_or_else(|| {
            let program = self.compile(types).map(Arc::new);
            PROGRAMS.lock().insert(key, program.clone());
            program
        })
    }

    fn operands(&self, types: &[DataType]) -> Vec<Operand> {
        let operand = |(data_type, written): (&DataType, &Option<Expr>)| {
            let text = written.as_ref().and_then(literal_text);
            let literal = text.and_then(|text| ScalarValue::try_from_string(text.to_owned(), data_type).ok());
            Operand { data_type: data_type.clone(), literal }
        };
        types.iter().zip(&self.literals).map(operand).collect()
    }

    fn fits(&self, definition: &Definition, operands: &[Operand]) -> Option<Vec<Fit>> {
        let fit = |(position, operand)| {
            definition.kind(position).fit(operand, Option::as_ref(&self.literals[position]), operands, self.dialect)
        };
        operands.iter().enumerate().map(fit).collect()
    }

    fn compile(&self, types: &[DataType]) -> Result<Program> {
        let dialect = self.dialect;
        let operands = self.operands(types);
        let candidates = definitions::of(&self.name, dialect).filter(|found| found.takes(types.len()));
        let fitting = candidates.filter_map(|definition| Some((definition, self.fits(definition, &operands)?)));
        let chosen = fitting.min_by_key(|(_, fits)| fits.iter().map(|fit| fit.conversions).sum::<usize>());
        let (definition, mut fits) = chosen.ok_or_else(|| {
            let shown = |(data_type, written): (_, &Option<Expr>)| {
                written.as_ref().map_or_else(|| describe(data_type), Expr::to_string)
            };
            differs(dialect, format!("`{}` of ({})", self.name, types.iter().zip(&self.literals).map(shown).join(", ")))
        })?;
        if *definition.kind(0) == Kind::Same {
            let common = common_type(&operands, Purpose::Choice, dialect)?;
            fits.iter_mut().for_each(|fit| fit.to = common.clone());
        }
        let positions = fits.iter().positions(|fit| fit.literal.is_none()).collect_vec();
        let fields =
            positions.iter().map(|position| Field::new(format!("p{position}"), fits[*position].to.clone(), true));
        let inputs = Arc::new(Schema::new(fields.collect_vec()));
        let argument = |(position, fit): (usize, Fit)| {
            fit.literal.unwrap_or_else(|| Expr::Identifier(Ident::new(format!("p{position}"))))
        };
        let mut translation = Translation::new(dialect);
        let body = translation.body(definition, &fits.into_iter().enumerate().map(argument).collect_vec(), None)?;
        let schema = Arc::new(DFSchema::try_from(inputs.clone())?);
        let logical = Planner::for_definitions(&translation).expression(body, &schema)?;
        super::coercion::check_calls(&logical, &schema)?;
        let body = physical(logical, &schema, 0)?;
        let result = Some(body.data_type(&inputs)?).filter(|found| *found != UNTYPED).unwrap_or(DataType::Utf8View);
        Ok(Program { positions, inputs, body, result })
    }

    fn run(&self, arrays: &[ArrayRef], rows: usize) -> Result<ArrayRef> {
        let program = self.program(&arrays.iter().map(|array| array.data_type().clone()).collect_vec())?;
        let inputs = program.positions.iter().zip(program.inputs.fields());
        let inputs = inputs.map(|(position, field)| implicitly(&arrays[*position], field.data_type(), self.dialect));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(program.inputs.clone(), inputs.try_collect()?, &options)?;
        exactly(&program.body.evaluate(&batch)?.into_array(rows)?, &program.result)
    }
}

impl ScalarUDFImpl for Call {
    #[expect(clippy::misnamed_getters, reason = "DataFusion shows this name in plans and messages")]
    fn name(&self) -> &str {
        &self.label
    }

    fn signature(&self) -> &Signature {
        &ANY_ARGUMENTS
    }

    /// While a query is planned its types are not final, so a refusal waits for `coercion`.
    fn return_type(&self, types: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(self.program(types).map_or(DataType::Null, |program| program.result.clone()))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> datafusion::error::Result<ColumnarValue> {
        over_arrays(&args.args, |arrays, rows| self.run(&arrays, rows))
    }
}
