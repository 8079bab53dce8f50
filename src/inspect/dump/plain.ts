type Edit = (owner: Record<string, unknown>, key: string, value: unknown) => unknown;

/** What a trip through JSON text would give, without the text. `edit` sees each member. */
export function toPlain(given: unknown, edit?: Edit): unknown {
  const value = hasToJson(given) ? given.toJSON() : given;
  if (typeof value === 'number') return Number.isFinite(value) ? value : null;
  if (typeof value === 'function') return undefined;
  if (!value || typeof value !== 'object') return value;
  const owner = value as Record<string, unknown>;
  const member = (key: string, item: unknown): unknown =>
    item === undefined ? item : toPlain(edit ? edit(owner, key, item) : item, edit);
  if (Array.isArray(value)) return value.map(item => member('', item) ?? null);
  const copy: Record<string, unknown> = {};
  for (const key of Object.keys(owner)) {
    const item = member(key, owner[key]);
    if (item === undefined) continue;
    // Some keys are a control plane's, and assigning this one would set the prototype.
    if (key === '__proto__') Object.defineProperty(copy, key, { value: item, enumerable: true });
    else copy[key] = item;
  }
  return copy;
}

function hasToJson(value: unknown): value is { toJSON(): unknown } {
  return typeof value === 'object' && typeof (value as { toJSON?: unknown })?.toJSON === 'function';
}
