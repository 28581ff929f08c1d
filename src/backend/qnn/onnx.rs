//! Writes the ONNX model of one matrix product. The field numbers are those of onnx.proto.

use super::CHUNK;
use crate::model::Matrix;
use crate::quant::{GROUP, Type};

/// Where `MatMulNBits` is defined.
const CONTRIBUTED: &str = "com.microsoft";
/// `TensorProto.DataType`.
const FLOAT: usize = 1;
const UINT8: usize = 2;

/// `y = x · (matrix / divisor)ᵀ`, for an `x` of [`CHUNK`] tokens.
pub fn model(matrix: &Matrix, divisor: f32) -> Vec<u8> {
    let product = if matrix.kind().is_float() { floats(matrix, divisor) } else { blocks(matrix, divisor) };
    let graph =
        product.bytes(2, "product").bytes(11, chunk("x", matrix.columns())).bytes(12, chunk("y", matrix.rows()));
    let operators = |domain, version| Message::default().bytes(1, domain).number(2, version);
    Message::default().number(1, 9).bytes(8, operators("", 20)).bytes(8, operators(CONTRIBUTED, 1)).bytes(7, graph).0
}

/// The node and the weights of a graph. `MatMul` wants a row for each input.
fn floats(matrix: &Matrix, divisor: f32) -> Message {
    let (rows, columns) = (matrix.rows(), matrix.columns());
    let (mut transposed, mut weights) = (vec![0.0; rows * columns], vec![0.0; columns]);
    for row in 0..rows {
        matrix.kind().decode(matrix.row(row), &mut weights);
        transposed[row..].iter_mut().step_by(rows).zip(&weights).for_each(|(out, weight)| *out = weight / divisor);
    }
    let weights = tensor("weights", FLOAT, &[columns, rows], bytemuck::cast_slice(&transposed));
    Message::default().bytes(1, node("MatMul", &["x", "weights"])).bytes(5, weights)
}

/// The same for `MatMulNBits`, whose blocks are Q4_0's and Q8_0's in another order: the scales lie apart, the
/// codes count from the middle of their range, and neighbours share a byte.
fn blocks(matrix: &Matrix, divisor: f32) -> Message {
    let (rows, columns) = (matrix.rows(), matrix.columns());
    let bits = if matrix.kind() == Type::Q4_0 { 4 } else { 8 };
    let (mut codes, mut scales) = (Vec::new(), Vec::new());
    for group in matrix.kind().groups(matrix.data()) {
        let unsigned = group.codes.map(|code| code.cast_unsigned().wrapping_add(1 << (bits - 1)));
        match bits {
            4 => codes.extend(unsigned.as_chunks().0.iter().map(|[low, high]| low | high << 4)),
            _ => codes.extend(unsigned),
        }
        scales.push(group.scales[0] / divisor);
    }
    let mut node = node("MatMulNBits", &["x", "codes", "scales"]).bytes(7, CONTRIBUTED);
    for (name, value) in [("K", columns), ("N", rows), ("bits", bits), ("block_size", GROUP)] {
        const INT: usize = 2;
        node = node.bytes(5, Message::default().bytes(1, name).number(3, value).number(20, INT));
    }
    Message::default()
        .bytes(1, node)
        .bytes(5, tensor("codes", UINT8, &[rows, columns / GROUP, GROUP * bits / 8], &codes))
        .bytes(5, tensor("scales", FLOAT, &[rows, columns / GROUP], bytemuck::cast_slice(&scales)))
}

fn node(operator: &str, inputs: &[&str]) -> Message {
    inputs.iter().fold(Message::default(), |node, input| node.bytes(1, input)).bytes(2, "y").bytes(4, operator)
}

fn tensor(name: &str, kind: usize, sizes: &[usize], data: &[u8]) -> Message {
    let shaped = sizes.iter().fold(Message::default(), |tensor, &size| tensor.number(1, size));
    shaped.number(2, kind).bytes(8, name).bytes(9, data)
}

/// Declares an input or an output.
fn chunk(name: &str, width: usize) -> Message {
    let dimension = |shape: Message, size| shape.bytes(1, Message::default().number(1, size));
    let shape = [1, CHUNK, width].into_iter().fold(Message::default(), dimension);
    let kind = Message::default().bytes(1, Message::default().number(1, FLOAT).bytes(2, shape));
    Message::default().bytes(1, name).bytes(2, kind)
}

/// A protocol buffer.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn number(self, field: usize, value: usize) -> Message {
        self.varint(field << 3).varint(value)
    }

    fn bytes(self, field: usize, value: impl AsRef<[u8]>) -> Message {
        let mut message = self.varint(field << 3 | 2).varint(value.as_ref().len());
        message.0.extend_from_slice(value.as_ref());
        message
    }

    fn varint(mut self, mut value: usize) -> Message {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
