import { quote } from '../../util/text';
import type * as wire from '../../wire/http-routes';
import type { HeaderAddition, HeaderEdits, HttpLevel, ValuePart } from '../model/http';
import type { Validation } from '../validation';
import { parseHeaderValue } from './header-value';
import { defined, fromEnum } from './reading';
import { token } from './text';

const MAX_ADDITIONS = 1000;
const ACTIONS = ['append', 'add_if_absent', 'overwrite', 'overwrite_if_present'] as const;
/** A wrong one would let a body be read as the next message. */
const FRAMING = new Set(['content-length', 'transfer-encoding']);
/** These belong to one connection, which is not a route's to manage. */
const PER_CONNECTION = new Set(['connection', 'expect', 'keep-alive', 'upgrade']);

export type EditFields = Pick<
  wire.Route,
  | 'requestHeadersToAdd'
  | 'requestHeadersToRemove'
  | 'responseHeadersToAdd'
  | 'responseHeadersToRemove'
>;

/** Its value may be a token, so neither JSON nor `util.inspect` shows it. */
class Addition implements HeaderAddition {
  readonly #value: readonly ValuePart[];

  constructor(
    readonly name: string,
    value: readonly ValuePart[],
    readonly action: HeaderAddition['action'],
    readonly keepEmpty: boolean,
  ) {
    this.#value = value;
  }

  get value(): readonly ValuePart[] {
    return this.#value;
  }
}

export function validateHeaderEdits(message: EditFields, check: Validation): HttpLevel {
  const edits = (side: 'request' | 'response'): HeaderEdits | undefined => {
    const add = validateAdditions(`${side}_headers_to_add`, message[`${side}HeadersToAdd`], check);
    const remove = check.each(
      `${side}_headers_to_remove`,
      message[`${side}HeadersToRemove`],
      name => editableName('', name, check),
    );
    return add.length + remove.length > 0 ? { remove, add } : undefined;
  };
  return defined({ requestHeaders: edits('request'), responseHeaders: edits('response') });
}

export function validateAdditions(
  field: string,
  options: readonly wire.HeaderValueOption[],
  check: Validation,
): readonly HeaderAddition[] {
  limitCount(field, options, check);
  return check.each(field, options, option => validateAddition(option, check)).flat();
}

/** These are applied in order, so a removal also undoes the additions before it. */
export function validateMutations(
  field: string,
  mutations: readonly wire.HeaderMutation[],
  check: Validation,
): HeaderEdits | undefined {
  limitCount(field, mutations, check);
  const remove: string[] = [];
  let add: HeaderAddition[] = [];
  check.each(field, mutations, mutation => {
    const { append } = mutation;
    if (append)
      return void check.within('append', () => add.push(...validateAddition(append, check)));
    const name = editableName('remove', mutation.remove ?? '', check);
    remove.push(name);
    add = add.filter(addition => addition.name !== name);
  });
  return mutations.length > 0 ? { remove, add } : undefined;
}

function limitCount(field: string, items: readonly unknown[], check: Validation): void {
  if (items.length > MAX_ADDITIONS)
    check.reject(field, `is over the limit of ${MAX_ADDITIONS} headers`);
}

/** Empty for one that is skipped. */
function validateAddition(option: wire.HeaderValueOption, check: Validation): HeaderAddition[] {
  const { header, append, appendAction, keepEmptyValue } = option;
  if (!header) check.reject('header', 'is required');
  if (append && appendAction) check.reject('append', 'cannot be set together with `append_action`');
  const name = addableName('header.key', header.key, check);
  if (PER_CONNECTION.has(name)) {
    check.skip('');
    return [];
  }
  const action =
    append?.value === false ? 'overwrite' : fromEnum('append_action', appendAction, ACTIONS, check);
  return [new Addition(name, parseHeaderValue(header.value, check), action, keepEmptyValue)];
}

export function addableName(field: string, text: string, check: Validation): string {
  const name = editableName(field, text, check);
  if (FRAMING.has(name)) check.reject(field, `is ${quote(name)}, which only the body may decide`);
  return name;
}

function editableName(field: string, text: string, check: Validation): string {
  if (text.startsWith(':') || text.toLowerCase() === 'host') {
    check.reject(
      field,
      `is ${quote(text)}, but neither a pseudo-header nor the host can be edited`,
    );
  }
  return token(field, text, check).toLowerCase();
}
