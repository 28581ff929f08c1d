// Norms, rotates and stores the keys and values of a batch: a group for each kv head and token.

KERNEL void cache_store(ATTENTION_PARAMETERS) {
    int head = get_group_id(0), row = first + get_group_id(1), at = position + row, padded = ROUND_UP(size, 8);
    size_t start = (size_t)(at % capacity * kv_heads + head) * padded;
    global const float *key = KEY(row, head), *value = VALUE(row, head);
    float2 key_moments = head_moments(key_norm, size, key), value_moments = head_moments(value_norm, size, value);
    for (int i = get_local_id(0); i < padded; i += GROUP) {
        vstore_half_rte(prepared(key, size, i, key_norm, key_moments, ROPE, at), start + i, (global half *)keys);
        vstore_half_rte(prepared(value, size, i, value_norm, value_moments, NO_ROPE, at), start + i,
                        (global half *)values);
    }
}
