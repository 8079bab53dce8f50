import { headerText, hostText, token } from '../../resources/route/text';
import { NONE, type Validation } from '../../resources/validation';
import { quote } from '../../util/text';
import { asBuffer } from '../../wire/scalars';
import type * as wire from './wire';

/**
 * `name` is in lower case, and `value` has a character for each byte. It is empty for a removal.
 */
export interface HeaderStep {
  readonly kind: 'add' | 'set' | 'remove';
  readonly name: string;
  readonly value: string;
}

/** Changing one of these would change where a message ends, or what becomes of its connection. */
const FRAMING =
  /^(content-length|transfer-encoding|connection|keep-alive|proxy-connection|upgrade|te|expect|http2-settings)$/;

/** Throws if one of `edits` cannot be made. A request's host can only be set. */
export function checkEditable(
  edits: readonly HeaderStep[],
  isRequest: boolean,
  check: Validation,
): void {
  for (const { kind, name, value } of edits) {
    const isHost = isRequest && name === 'host';
    if (isHost && kind === 'set' && hostText(kind, value, check)) continue;
    if (isHost || FRAMING.test(name)) {
      check.reject(kind, `has ${quote(name)}, which a route may not change in that way`);
    }
  }
}

/** In Linkerd's order: additions, then replacements, then removals. */
export function readHeaderSteps(message: wire.HeaderModifier, check: Validation): HeaderStep[] {
  const readName = (field: string, text: string): string => token(field, text, check).toLowerCase();
  const edits = (['add', 'set'] as const).flatMap(kind =>
    check.each(`${kind}.headers`, message[kind]?.headers ?? NONE, header => ({
      kind,
      name: readName('name', header.name),
      value: headerText('value', asBuffer(header.value).toString(), check),
    })),
  );
  const removals = check.each('remove', message.remove, name => readName('', name));
  return [...edits, ...removals.map(name => ({ kind: 'remove' as const, name, value: '' }))];
}
