#!/usr/bin/env node
import { CommanderError } from 'commander';
import { messageOf, XdsError } from '../util/errors';
import { FAILURE, program, terminal, WRONG_USAGE } from './program';

let wantsJson = false;
program.hook('preAction', (_, command) => void (wantsJson = command.opts().json === true));

// A reader such as `head` may leave early.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code === 'EPIPE') process.exit();
  terminal.note(`xds-mesh: cannot write the output: ${error.message}`);
  process.exit(FAILURE);
});
process.stderr.on('error', () => undefined);

program.parseAsync().catch((error: unknown) => {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : WRONG_USAGE;
    return;
  }
  process.exitCode = FAILURE;
  const message = messageOf(error);
  terminal.note(`xds-mesh: ${message}`);
  if (!wantsJson) return;
  const { code, stage } = error instanceof XdsError ? error : ({} as Partial<XdsError>);
  terminal.json({ error: { code, stage, message } }, { oneLine: true });
});
