#!/usr/bin/env node
import { Command, CommanderError, Option } from 'commander';
import { messageOf } from '../util/errors';
import { printable } from '../util/text';
import { VERSION } from '../util/version';
import type { ValidateOptions } from './validate';

const FAILURE = 1;
const WRONG_USAGE = 2;

// Each command loads its own code, so that --help needs neither grpc-js nor the schema.
const program = new Command('xds-mesh')
  .description('Join an xDS service mesh from Node with no sidecar.')
  .version(VERSION)
  .showHelpAfterError('Run "xds-mesh --help" for usage.')
  .configureOutput({ outputError: (text, write) => write(text.replace(/[^\n]+/g, printable)) })
  .exitOverride()
  .addHelpText('after', '\nExamples:\n  $ xds-mesh demo\n  $ xds-mesh validate envoy.yaml');

program
  .command('demo')
  .summary('watch real calls follow a canary, an outage and a TTL')
  .description(
    'Starts a control plane and three backends on loopback, and sends real gRPC calls through ' +
      'xds:///. Ends within 20 seconds. Exits with 1 if a call that should succeed fails.',
  )
  .option('--delta', 'use Delta xDS instead of State of the World')
  .addHelpText('after', '\nExample:\n  $ xds-mesh demo --delta')
  .action(async ({ delta }: { delta?: boolean }) => {
    const { runDemo } = require('./demo/demo') as typeof import('./demo/demo');
    await runDemo(delta ? 'DELTA_GRPC' : 'GRPC', process.stdout);
  });

program
  .command('validate')
  .summary('check bootstraps and resource files, offline')
  .description(
    'Checks gRPC or Envoy bootstraps, and resource files, as a client would read them. Prints ' +
      'errors and skipped settings with their field paths. Opens no connection. Exits with 1 if ' +
      'any file has an error.',
  )
  .argument('<file...>', 'JSON or YAML, or a binary DiscoveryResponse named *.pb')
  .addOption(
    new Option('--profile <name>', "whose rules apply to resources, as the client's `profile`")
      .choices(['envoy', 'grpc'])
      .default('envoy'),
  )
  .option(
    '--skip-filter <type>',
    "a filter's type to go without, as in the client's `skipFilters`; may be repeated",
    (type, earlier: string[] = []) => [...earlier, type],
  )
  .addHelpText('after', '\nExample:\n  $ xds-mesh validate envoy.yaml clusters.yaml')
  .action((files: string[], options: ValidateOptions) => {
    const { validateFiles } = require('./validate') as typeof import('./validate');
    if (!validateFiles(files, options, process.stdout)) process.exitCode = FAILURE;
  });

// A reader such as `head` may leave early.
process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  if (error.code === 'EPIPE') process.exit();
  console.error(`xds-mesh: cannot write the output: ${printable(error.message)}`);
  process.exit(FAILURE);
});

program.parseAsync().catch((error: unknown) => {
  if (error instanceof CommanderError) {
    process.exitCode = error.exitCode === 0 ? 0 : WRONG_USAGE;
    return;
  }
  console.error(`xds-mesh: ${printable(messageOf(error))}`);
  process.exitCode = FAILURE;
});
