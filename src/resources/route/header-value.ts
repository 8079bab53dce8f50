import { quote } from '../../util/text';
import type { ValuePart } from '../model/http';
import type { Validation } from '../validation';
import { headerText, headerToRead } from './text';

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
export function parseHeaderValue(value: string, check: Validation): readonly ValuePart[] {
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
  const operator = `has the operator ${quote(command)}`;
  if (PLAIN_COMMANDS.has(command)) {
    if (argument || length) check.reject(FIELD, `${operator}, which takes no argument or length`);
    return { command, argument };
  }
  if (!HEADER_COMMANDS.has(command)) check.reject(FIELD, `${operator}, which is not supported`);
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
