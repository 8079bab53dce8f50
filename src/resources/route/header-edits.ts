import { quote } from '../../util/text';
import type * as wire from '../../wire/http-routes';
import { validateString } from '../matchers';
import type { HeaderAddition, HeaderEdits, HttpLevel, ValuePart } from '../model/http';
import { NONE, type Validation } from '../validation';
import { defined, fromEnum, headerText, headerToRead, token } from './reading';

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

/** Each is a level of its own, since they are applied one after another. */
export function validateMutations(
  field: string,
  mutations: readonly wire.HeaderMutation[],
  check: Validation,
): readonly HeaderEdits[] {
  limitCount(field, mutations, check);
  return check.each(field, mutations, ({ append, remove, removeOnMatch }): HeaderEdits => {
    if (append) {
      return { remove: NONE, add: check.within('append', () => validateAddition(append, check)) };
    }
    if (!removeOnMatch) return { remove: [editableName('remove', remove ?? '', check)], add: NONE };
    const removeMatching = check.within('remove_on_match.key_matcher', () =>
      validateString(removeOnMatch.keyMatcher ?? check.reject('', 'is required'), check),
    );
    return { remove: NONE, removeMatching, add: NONE };
  });
}

function limitCount(field: string, items: readonly unknown[], check: Validation): void {
  if (items.length > MAX_ADDITIONS)
    check.reject(field, `is over the limit of ${MAX_ADDITIONS} headers`);
}

/** Gives an empty list for an addition that is skipped. */
function validateAddition(option: wire.HeaderValueOption, check: Validation): HeaderAddition[] {
  const { header, append, appendAction, keepEmptyValue } = option;
  if (!header) check.reject('header', 'is required');
  if (header.rawValue.length > 0) check.refuse('header.raw_value');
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

const FIELD = 'header.value';
const HEADER_COMMANDS = new Set(['REQ', 'RESP']);
const PLAIN_COMMANDS = new Set([
  'DOWNSTREAM_LOCAL_ADDRESS',
  'DOWNSTREAM_LOCAL_ADDRESS_WITHOUT_PORT',
  'DOWNSTREAM_LOCAL_PORT',
  'DOWNSTREAM_PEER_URI_SAN',
  'DOWNSTREAM_REMOTE_ADDRESS',
  'DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT',
  'DOWNSTREAM_REMOTE_PORT',
  'HOSTNAME',
  'PROTOCOL',
  'RESPONSE_CODE',
  'ROUTE_NAME',
  'UPSTREAM_CLUSTER',
  'UPSTREAM_HOST',
  'UPSTREAM_REMOTE_ADDRESS',
  'VIRTUAL_HOST_NAME',
]);
/** An escaped percent sign, an operator, or a percent sign that begins neither. */
const PERCENT = /%%|%([A-Z\d_]+)(?:\((.*?)\))?(?::(\d+))?%|%/g;

/** Splits a value into its text and its `%COMMAND(argument):length%` operators. */
function parseHeaderValue(value: string, check: Validation): readonly ValuePart[] {
  const text = headerText(FIELD, value, check);
  const parts: ValuePart[] = [];
  let literal = '';
  let position = 0;
  for (const { 0: whole, 1: command, 2: argument = '', 3: length, index } of text.matchAll(
    PERCENT,
  )) {
    if (whole === '%') {
      check.reject(
        FIELD,
        `has a "%" at offset ${index} that begins no operator; write "%%" for one`,
      );
    }
    literal += text.slice(position, index) + (command ? '' : '%');
    position = index + whole.length;
    if (!command) continue;
    if (literal) parts.push(literal);
    literal = '';
    parts.push(validateOperator(command, argument, length, check));
  }
  literal += text.slice(position);
  return literal ? [...parts, literal] : parts;
}

function validateOperator(
  command: string,
  argument: string,
  length: string | undefined,
  check: Validation,
): ValuePart {
  // What lies between two percent signs may be a piece of a URL-encoded token.
  const isName = /^[A-Z]+(_[A-Z\d]+)*$/.test(command);
  const operator = isName ? `has the operator ${quote(command)}` : 'has an operator';
  if (PLAIN_COMMANDS.has(command)) {
    if (argument || length) check.reject(FIELD, `${operator}, which takes no argument or length`);
    return { command, argument };
  }
  if (!HEADER_COMMANDS.has(command)) check.refuse(FIELD, `${operator}, which is not supported`);
  const names = argument.split('?');
  if (names.length > 2 || names.includes('')) {
    check.reject(FIELD, `${operator}, which needs a header's name, or two with "?" between`);
  }
  return {
    command,
    argument: names.map(name => headerToRead(FIELD, name, check)).join('?'),
    ...(length && { maxLength: Number(length) }),
  };
}
