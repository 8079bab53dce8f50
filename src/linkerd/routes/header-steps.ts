import { headerText, token } from '../../resources/http/text';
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

/** Changing one of these would change where a message ends, or where it goes. */
const FRAMING =
  /^(host|content-length|transfer-encoding|connection|keep-alive|proxy-connection|upgrade|te|expect|http2-settings)$/;

/** In Linkerd's order: additions, then replacements, then removals. */
export function readHeaderSteps(message: wire.HeaderModifier, check: Validation): HeaderStep[] {
  const readName = (field: string, text: string): string => {
    const name = token(field, text, check).toLowerCase();
    if (FRAMING.test(name)) check.reject(field, `is ${quote(name)}, which a route may not change`);
    return name;
  };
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
