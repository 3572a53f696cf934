//! Decompresses raw LZ4 blocks, which nvcc uses for cubins up to CUDA 12.

/// A token with this length continues it in the bytes that follow.
const EXTENDED_LENGTH: u8 = 15;
const MIN_MATCH: usize = 4;

/// Returns `None` if `block` is broken, or does not give exactly `size` bytes.
pub fn decompress(block: &[u8], size: usize) -> Option<Vec<u8>> {
    let mut input = block.iter().copied();
    let mut output = Vec::with_capacity(size);
    loop {
        let token = input.next()?;
        let literals = length(token >> 4, &mut input)?;
        output.extend(input.by_ref().take(literals));
        if output.len() >= size {
            return (output.len() == size).then_some(output);
        }
        let distance = u16::from_le_bytes([input.next()?, input.next()?]);
        let start = output.len().checked_sub(distance.into())?;
        let matched = length(token & EXTENDED_LENGTH, &mut input)? + MIN_MATCH;
        if output.len() + matched > size {
            return None;
        }
        // A match may overlap what it writes.
        for at in start..start + matched {
            output.push(*output.get(at)?);
        }
    }
}

fn length(in_token: u8, input: &mut impl Iterator<Item = u8>) -> Option<usize> {
    let mut length = usize::from(in_token);
    let mut continues = in_token == EXTENDED_LENGTH;
    while continues {
        let byte = input.next()?;
        length += usize::from(byte);
        continues = byte == u8::MAX;
    }
    Some(length)
}
