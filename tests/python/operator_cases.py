"""Cases for the operator tests. Each is a Python expression over the tensors of `make_inputs`.

The first axis of the tensors in BATCHED varies in the test of dynamic sizes, so cases must not assume it.
"""

import torch

BATCHED = ("x", "y", "positive", "unit", "i", "j", "mask", "ids", "signal", "image", "volume", "q", "k", "v", "grid")


def make_inputs(dtype, device, batch=3):
    generator = torch.Generator().manual_seed(batch)

    def floats(*shape):
        return torch.randn(shape, generator=generator)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    # Distinct in every float type, so that no tie decides an index.
    distinct = (torch.randperm(batch * 24, generator=generator).view(batch, 4, 6) - batch * 12) / 16
    tensors = {
        "x": distinct,
        "y": floats(batch, 4, 6),
        "positive": floats(batch, 4, 6).abs() + 0.25,
        "unit": floats(batch, 4, 6).tanh() * 0.9,
        "i": integers(-9, 10, batch, 4, 6),
        "j": integers(1, 5, batch, 4, 6) * (integers(0, 2, batch, 4, 6) * 2 - 1),
        "mask": floats(batch, 4, 6) > 0,
        "ids": integers(0, 4, batch, 4, 6),
        "signal": floats(batch, 4, 11),
        "image": floats(batch, 4, 7, 10),
        "volume": floats(batch, 4, 4, 5, 6),
        "q": floats(batch, 4, 5, 8),
        "k": floats(batch, 4, 7, 8),
        "v": floats(batch, 4, 7, 8),
        "grid": floats(batch, 3, 5, 2) * 0.8,
        "row": floats(6),
        "channel": floats(4),
        "matrix": floats(5, 6),
        "square": floats(6, 6),
        "kernel": floats(4, 4, 3, 3, 3) / 4,
        "picks": torch.tensor([3, 0, 3, 1]),
        "order": torch.tensor([2, 0, 3]),
        "special": torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1.5]),
    }
    # Narrowed on the device: the CPU may set a NaN's sign, and a GPU's own sort then puts it first.
    return {name: t.to(device).to(dtype if t.is_floating_point() else t.dtype) for name, t in tensors.items()}


def each(template, *values):
    return [template.replace("@@", str(value)) for value in values]


def words(template, text):
    return each(template, *text.split())


def both_corners(template):
    return each(template, "align_corners=False", "align_corners=True")


FAMILIES = {
    "arithmetic": [
        *words("x.@@()", "neg abs sign square floor ceil trunc round frac exp expm1 exp2 sin cos atan sinh cosh tanh"),
        *words("x.@@()", "asinh erf erfc sigmoid sinc deg2rad rad2deg signbit"),
        *words("positive.@@()", "sqrt rsqrt log log2 log10 log1p reciprocal lgamma"),
        *words("unit.@@()", "asin acos atanh tan"),
        *words("torch.@@(x, y)", "add sub rsub mul div maximum minimum atan2 hypot copysign logaddexp"),
        *words("torch.@@(x, positive)", "remainder fmod xlogy"),
        *words("torch.@@(special, row)", "fmax fmin maximum minimum"),
        *words("positive ** @@", "0 1 2 3 0.5 -0.5 -1 -2 1.7 y"),
        *words("x.clamp(@@)", "-0.5,0.5 min=0 max=0.25 -positive,positive"),
        *words("special.@@()", "nan_to_num sign relu"),
        "(positive + 1).acosh()",
        "2 ** x",
        "x.add(row, alpha=-2.5)",
        "x.lerp(y, positive)",
        "x.addcmul(y, row, value=2)",
        "x.addcdiv(y, positive, value=0.5)",
        "x // 0.75",
        "x.div(-0.75, rounding_mode='trunc')",
        "(2.0 ** ids.float()).log2().floor()",
    ],
    "integers": [
        *words("i @@ j", "+ - * / // % & | ^ == != < <= > >="),
        *words("i @@ ids", "<< >> **"),
        *words("i.@@()", "neg abs sign square bitwise_not sigmoid sum prod cumsum(1).sum"),
        *words("i.to(torch.@@) * 100 // 3", "int8 uint8 int16 int32"),
        "i.fmod(j)",
        "i.div(j, rounding_mode='trunc')",
        "(ids + 2**53 + 60) % 64",
        "(ids + 2**62).amax(1) - 2**62",
        "(ids + 3) ** 31",
        "(ids + 2**53).sort(stable=True)",
        "i @ j.mT if i.is_cpu else i",
        "(x * 3).long()",
        "i.clamp(-2, 5)",
    ],
    "promotion": [
        *words("i * @@", "0.25 True x j.int() row[0]"),
        *words("mask @@", "+mask.roll(1) *mask.roll(1) +1 *2.5 &True"),
        "x.half() / row.float()[0]",
        "x.half() + y.bfloat16()",
        "i.to(torch.uint8) + j.to(torch.int8)",
        "i.int() + picks[0]",
        "i < 2.5",
        "i.clamp(max=2.5)",
        "torch.cat([mask, ~mask], 1)",
        "torch.cat([i, x, mask], 2)",
        "torch.where(mask, i, 0.5)",
        "torch.where(mask, 1, 0)",
        "mask.sum(1)",
        "mask.cumsum(2)",
        "x.sum(1, dtype=torch.float64)",
        "x.bool()",
        "x.double().softmax(1)",
    ],
    "logic": [
        *words("torch.logical_@@(x, i)", "and or xor"),
        *words("special.@@()", "isnan isinf isfinite isposinf isneginf logical_not"),
        *words("x.@@", "tril() triu(1) tril(-2) masked_fill(mask,-1) masked_fill(mask[0],row[0]) where(mask,row)"),
        "special >= row",
        "torch.isclose(x, x.round(), atol=0.2)",
        "torch.isin(i, picks)",
    ],
    "activations": [
        *words("F.@@(x * 3)", "relu relu6 gelu silu mish hardswish hardsigmoid hardtanh leaky_relu elu selu celu"),
        *words("F.@@(x * 3)", "softplus softsign logsigmoid hardshrink softshrink tanhshrink glu"),
        "F.gelu(x * 3, approximate='tanh')",
        "F.softplus(x * 3, beta=2, threshold=3)",
        "F.prelu(x, channel)",
        "F.threshold(x, 0.25, -2)",
        "F.dropout(x, 0.5, training=False)",
    ],
    "creation": [
        *words("torch.@@_like(x)", "zeros ones"),
        *words("torch.arange(@@)", "x.shape[0] 2,11,3 x.shape[0],0,-1 0,1,0.15"),
        *words("x.new_@@", "zeros(x.shape[0],2) ones(3) full((2,),1.5)"),
        *words("torch.full((2,), @@)", "True 7 0.5 x.shape[0]"),
        "torch.linspace(-1, 2, 7)",
        "torch.eye(3, 4)",
        "torch.tensor([1.5, 2]) + x[..., :2]",
        "torch.empty_like(x).copy_(i[0])",
        "x.clone().fill_(2)",
        "i.type_as(x)",
        "x * x.shape[0] ** -0.5 + x.numel() // 5",
    ],
    "views": [
        *words("x.@@", "reshape(-1,4,2,3) flatten(1) unflatten(2,(2,-1)) permute(2,0,1) mT movedim(0,-1)"),
        *words("x[@@]", "1 -1 :,1:3 ...,::4 ...,-4:-1 :,5:9 1: :-1 None,...,None :,-100:100"),
        *words("x.@@", "split(4,2) split([1,3],1) chunk(4,-1) unbind(1) tensor_split(4,2) narrow(1,-3,2)"),
        *words("x.@@", "diagonal(1,1,2) diagonal(-1,2,1) unfold(2,3,2) as_strided((3,4),(2,5),1)"),
        "x[:, :1].expand(2, -1, 3, -1)",
        "x[:, :1].squeeze((1, 2))",
        "x.slice_scatter(y[..., :3], 2, 0, 6, 2)",
        "x.select_scatter(y[:, 0], 1, -1)",
        "torch.meshgrid(row, channel, indexing='xy')",
        "torch.broadcast_tensors(x, row)",
    ],
    "rearranging": [
        *words("torch.@@", "cat([x,y[:1]]) cat([x,y,x],-1) stack([x,y],2) hstack([x,y]) dstack([row,row])"),
        *words("x.@@", "repeat(2,1,1,2) tile(2) repeat_interleave(2,1) flip(0,2) roll((1,-2),(0,2)) roll(5)"),
        *words("x.@@", "rot90(1,(1,2)) diff() diff(2,1,y) diag_embed(1)"),
        *words("F.pad(image, (2, 3, 1, -1), '@@')", "constant reflect replicate circular"),
        *words("F.pad(volume, (1, 2, 0, 1, 2, 1), '@@')", "reflect replicate"),
        "F.pad(x, (1, 0), value=-2.5)",
        "channel.repeat_interleave(picks, output_size=7)",
        "F.pixel_shuffle(image, 2)",
        "F.pixel_unshuffle(x[:, None], 2)",
        "torch.block_diag(matrix, row, square)",
        "F.channel_shuffle(image, 2)",
    ],
    "indexing": [
        *words("x[@@]", ":,picks :,picks-4 ...,ids[0] :,picks,picks :,order[:,None],picks picks%2,:,picks"),
        *words("x.gather(@@, ids[:, :3])", "1 -1"),
        *words("x.scatter_reduce(2, ids, y, '@@')", "sum prod mean amax amin"),
        *words("x.scatter_reduce(1, ids, y, '@@', include_self=False)", "mean amax"),
        *words("F.embedding_bag(ids.flatten(0, 1), matrix, mode='@@', padding_idx=1)", "sum mean max"),
        "x.index_select(-1, picks)",
        "F.embedding(ids, matrix)",
        "F.embedding_bag(picks, matrix, picks.sort()[0], per_sample_weights=channel, mode='sum')",
        "x.take(i)",
        "x.scatter(1, ids[:, :1], y)",
        "x.scatter(2, ids, 2.5)",
        "x.scatter_add(-1, ids, y)",
        "i.scatter_add(1, ids, j)",
        "x.index_add(1, picks, y, alpha=2)",
        "x.index_copy(1, order, y[:, :3])",
        "x.index_fill(2, picks, 7)",
        "matrix.index_put((picks, picks - 4), channel, accumulate=True)",
        "matrix.index_put((order,), row)",
        "x.index_put((mask,), row[0])",
        "x.masked_scatter(mask, y)",
        "F.one_hot(ids, 5)",
    ],
    "reductions": [
        *words("y.@@()", "sum mean var std max min norm"),
        *words("x.@@((0, -1), keepdim=True)", "sum mean var std amax amin logsumexp"),
        *words("x.@@(1)", "prod max min argmax argmin cumsum cumprod cummax cummin median"),
        *words("i.@@(-1)", "max argmin count_nonzero"),
        *words("mask.@@", "any() all(1) any((0,2))"),
        *words("special.@@", "max(0) argmin() nansum() amin() sort(stable=True)"),
        *words("torch.linalg.vector_norm(x, @@, 2)", "0 1 3 torch.inf"),
        *words("x.@@", "argmax() sort(0) argsort(1,True) topk(2) topk(3,1,False) kthvalue(2)"),
        "torch.var_mean(x + 100, 2, correction=0)",
        "torch.bucketize(x, row.sort()[0])",
        "torch.searchsorted(i.sort()[0], j, right=True)",
        "square.float().trace()",
    ],
    "products": [
        *words("x @ @@", "row square y.mT y[:1].mT y[:,None].mT"),
        *words("@@ @ y.mT", "row matrix"),
        *words("torch.einsum('@@', x, y)", "bij,bkj->bik bij,bij->b ...j,...j bij,ckj->kbic bij,bkl->jl"),
        *words("torch.cdist(x.float(), y.float(), @@)", "1 2"),
        "F.linear(x, square, row)",
        "row.dot(row)",
        "matrix.mv(row)",
        "torch.addmm(row, matrix, square, beta=0.5, alpha=2)",
        "torch.addmm(special, matrix, square, beta=0)",
        "torch.baddbmm(channel, x, y.mT)",
        "torch.einsum('ii,j,ki->kj', square, channel, matrix)",
        "torch.tensordot(x, y, ([1, 2], [1, 2]))",
        "torch.outer(row, channel)",
        "torch.linalg.cross(x[..., :3], y[..., 3:])",
        "torch.pdist(matrix.float())",
        "F.cosine_similarity(x, y)",
        "F.mse_loss(x, y)",
        "F.binary_cross_entropy_with_logits(x, unit.abs(), pos_weight=row.abs())",
        "F.cross_entropy(x, ids[:, 0], channel.abs(), ignore_index=2)",
        "torch.lstm_cell(x[:, 0], (y[:, 0, :1], y[:, 1, :1]), matrix[:4], channel[:, None], channel, channel)",
        "torch.gru_cell(x[:, 0], y[:, 0, :2], square, square[:, :2], row, row)",
    ],
    "attention": each(
        "F.scaled_dot_product_attention(@@)",
        "q, k, v",
        "q, k, v, is_causal=True, scale=0.2",
        "q, k, v, (q @ k.mT)[:, :1].tanh()",
        "q, k, v, torch.arange(7) % 3 > torch.arange(5)[:, None] % 2",
        "q, k[:, :2], v[:, :2], enable_gqa=True",
        "q[:, 0], k[:, 0], v[:, 0, :, :3]",
        "q[:, None], k[:1, None], v[:1, None]",
        "q.double(), k.double(), v.double(), is_causal=True",
    ),
    "convolution": [
        *each("F.conv2d(image, kernel[..., 0], @@)", "channel", "stride=(2, 3), padding=2, dilation=(1, 2)"),
        *each(
            "F.conv_transpose2d(image, kernel[..., 0], @@)",
            "channel, padding=1",
            "stride=2, padding=1, output_padding=1",
            "stride=(4, 3), padding=(3, 0), output_padding=(3, 1), groups=2",
            "stride=2, dilation=(2, 3), output_padding=(1, 2), groups=4",
        ),
        "F.conv2d(image, kernel[:, :2, :2, :, 0], padding='same', groups=2)",
        "F.conv2d(image, kernel[:, :1, 0], padding=1, groups=4)",
        "F.conv2d(image[0], kernel[..., 0])",
        "F.conv1d(signal, kernel[..., 0, 0], channel, stride=2, padding=1)",
        "F.conv3d(volume, kernel, channel, padding=1)",
        "F.conv_transpose1d(signal, kernel[..., 0, 0], channel, stride=3, padding=2)",
        "F.conv_transpose3d(volume, kernel, stride=2, padding=1)",
        "F.unfold(image, (2, 3), padding=1, stride=2)",
        "F.fold(x, (3, 4), 2)",
    ],
    "normalisation": [
        *words("x.@@", "softmax(-1) softmax(0) log_softmax(1)"),
        "F.layer_norm(y, (6,), row, row)",
        "F.layer_norm(y, (4, 6))",
        "F.rms_norm(y, (6,), row, 1e-6)",
        "F.group_norm(image, 2, channel, channel)",
        "F.instance_norm(image, weight=channel)",
        "F.batch_norm(image, channel, channel.abs() + 0.1, channel, channel)",
        "F.batch_norm(signal, None, None, training=True)",
        "F.normalize(y, dim=2)",
        "F.local_response_norm(image.float(), 3)",
    ],
    "pooling": [
        *words("F.max_pool2d(image, @@)", "2 3,2,1 (3,2),2,1,ceil_mode=True 2,1,1,2 3,2,1,return_indices=True"),
        *words("F.avg_pool2d(image, @@)", "2 3,2,1 3,2,1,True 4,3,1,True,False 2,divisor_override=3 2,2,1,True"),
        *words("F.adaptive_avg_pool2d(image, @@)", "1 (3,4) (9,23) (None,5)"),
        *words("F.adaptive_max_pool2d(image, @@, True)", "(3,4) (9,11)"),
        *words("F.@@_pool1d(signal, 3)", "max avg adaptive_max adaptive_avg"),
        *words("F.@@_pool3d(volume.float(), 3)", "max avg adaptive_max adaptive_avg"),
        *words("F.@@_pool2d(image[0], 2)", "max avg adaptive_avg"),
        "F.max_unpool2d(*F.max_pool2d(image.float(), 2, return_indices=True), 2)",
    ],
    # torch.export keeps these for one size only.
    "static": [
        *words("torch.linalg.norm(x, @@, (1, 2))", "'fro' 1 -torch.inf"),
        *words("torch.linalg.norm(x[:, :0, :0], @@, (1, 2))", "1 torch.inf"),
        *words("x.@@", "view(-1,8) mT.reshape(6,-1) take_along_dim(ids[:1],2) unbind()"),
        "torch.fake_quantize_per_tensor_affine(x.float(), 0.11, 3, 0, 15)",
        "torch.fake_quantize_per_channel_affine(x.float(), channel.float().abs() + 0.1, picks.int(), 1, -8, 7)",
    ],
    "resampling": [
        *words("F.interpolate(image, @@)", "scale_factor=2 scale_factor=3 scale_factor=(1.7,0.6) (5,23)"),
        *words("F.interpolate(image, (5, 23), mode='@@')", "nearest-exact area"),
        *both_corners("F.interpolate(image, scale_factor=(1.7, 0.6), mode='bilinear', @@)"),
        *both_corners("F.interpolate(image, (1, 23), mode='bilinear', @@)"),
        *both_corners("F.interpolate(image, scale_factor=(1.7, 0.6), mode='bicubic', @@)"),
        *both_corners("F.interpolate(image, scale_factor=(4, 2.5), mode='bilinear', @@)"),
        "F.interpolate(image, scale_factor=(5, 0.6), mode='bicubic')",
        *both_corners("F.interpolate(signal, scale_factor=2.5, mode='linear', @@)"),
        *both_corners("F.interpolate(volume, (3, 7, 6), mode='trilinear', @@)"),
        *words("F.interpolate(image.float(), (3, 13), mode='@@', antialias=True)", "bilinear bicubic"),
        "F.interpolate(image, scale_factor=1.05, mode='bilinear')",
        "F.interpolate(signal, 7)",
        "F.interpolate(volume, scale_factor=1.5)",
        *(
            case
            for mode in ("bilinear", "nearest", "bicubic")
            for padding in ("zeros", "border", "reflection")
            for case in both_corners(f"F.grid_sample(image.float(), grid.float(), '{mode}', '{padding}', @@)")
        ),
        *both_corners("F.affine_grid(y[:2, :2, :3].float(), (2, 1, 4, 5), @@)"),
    ],
}
