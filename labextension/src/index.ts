/** The plugin, and the commands behind its buttons and palette entries. */
import {
  ILabShell,
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin
} from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { ITranslator, nullTranslator } from '@jupyterlab/translation';

import { fix } from './actions/fix';
import { discard, replace, restore } from './actions/kept';
import { clean, load, park, resume } from './actions/kernel';
import { endOrphan } from './actions/orphans';
import { release } from './actions/release';
import { Task } from './actions/task';
import { COMMANDS, type IProps } from './components/common';
import { addFixBars } from './fixbars';
import { GpuModel } from './model';
import { GpuPanel, GpuStatus } from './panel';
import { Server } from './server';
import { ViewTracker } from './views';

const PLUGIN = 'jupyter-gpumem:plugin';

type Args = Readonly<Record<string, unknown>>;

function addCommands(app: JupyterFrontEnd, { model, trans }: IProps, panelId: string): void {
  const { commands } = app;
  const kernelOf = (args: Args) => (args.kernel as string | undefined) ?? model.kernel?.id;
  const start = (action: (task: Task) => Promise<void>) =>
    new Task(model, app.serviceManager, trans).run(action);
  const startIfFree = (action: (task: Task) => Promise<void>) =>
    model.pending ? undefined : start(action);

  commands.addCommand(COMMANDS.open, {
    label: trans.__('Show GPU Memory'),
    execute: () => app.shell.activateById(panelId)
  });

  const kernelCommands = [
    [COMMANDS.load, trans.__('Track GPU Memory in This Kernel'), load],
    [COMMANDS.clean, trans.__('Clean GPU Memory…'), clean],
    [COMMANDS.park, trans.__("Park the Kernel's GPU Tensors"), park],
    [COMMANDS.resume, trans.__("Resume the Kernel's Parked GPU Tensors"), resume]
  ] as const;
  for (const [command, label, action] of kernelCommands) {
    commands.addCommand(command, {
      label,
      isEnabled: args => !!kernelOf(args),
      execute: args => startIfFree(async task => action(task, await task.target(kernelOf(args))))
    });
  }

  // Release is the way out when another action waits for a kernel that hangs.
  commands.addCommand(COMMANDS.release, {
    label: trans.__("Release the Kernel's GPU Memory…"),
    isEnabled: args => !!kernelOf(args),
    execute: args => start(async task => release(task, await task.target(kernelOf(args))))
  });

  commands.addCommand(COMMANDS.fix, {
    label: trans.__('Fix the Last GPU Error…'),
    isEnabled: args => !!kernelOf(args),
    execute: args =>
      startIfFree(async task =>
        fix(task, await task.target(kernelOf(args)), args.count as number | undefined)
      )
  });

  const fileCommands = [
    [COMMANDS.restore, trans.__('Restore Kept Variables'), restore],
    [COMMANDS.replace, trans.__('Replace Variables with Kept Ones…'), replace],
    [COMMANDS.discard, trans.__('Delete Kept Variables…'), discard]
  ] as const;
  for (const [command, label, action] of fileCommands) {
    commands.addCommand(command, {
      label,
      execute: args =>
        startIfFree(task => action(task, kernelOf(args), args.path as string | undefined))
    });
  }

  commands.addCommand(COMMANDS.end, {
    label: trans.__('End an Orphaned GPU Process…'),
    execute: args => startIfFree(task => endOrphan(task, args.pid as number | undefined))
  });
}

async function followSettings(registry: ISettingRegistry, model: GpuModel): Promise<void> {
  const settings = await registry.load(PLUGIN);
  const apply = () => {
    model.settings = { ...model.settings, ...settings.composite };
    model.notifyViews();
  };
  settings.changed.connect(apply);
  apply();
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN,
  description: "Shows what holds each notebook's GPU memory, and gets it back.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [
    ILabShell,
    ITranslator,
    ICommandPalette,
    IStatusBar,
    ISettingRegistry,
    ILayoutRestorer
  ],
  activate: (
    app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    labShell: ILabShell | null,
    translator: ITranslator | null,
    palette: ICommandPalette | null,
    statusBar: IStatusBar | null,
    settings: ISettingRegistry | null,
    restorer: ILayoutRestorer | null
  ) => {
    const trans = (translator ?? nullTranslator).load('jupyter_gpumem');
    const model = new GpuModel(
      new Server(app.serviceManager.serverSettings),
      new ViewTracker(notebooks, labShell)
    );
    const props: IProps = { model, trans, run: (id, args) => void app.commands.execute(id, args) };

    const panel = new GpuPanel(props);
    app.shell.add(panel, 'right', { rank: 500 });
    restorer?.add(panel, panel.id);

    addCommands(app, props, panel.id);
    addFixBars(props, notebooks);
    for (const command of Object.values(COMMANDS)) {
      palette?.addItem({ command, category: trans.__('GPU Memory') });
    }

    const item = new GpuStatus(props);
    model.hasStatusBar = !!statusBar;
    statusBar?.registerStatusItem(PLUGIN, {
      item,
      align: 'left',
      rank: 2,
      isActive: () => item.isActive,
      activeStateChanged: model.stateChanged
    });

    if (settings) {
      void followSettings(settings, model);
    }
  }
};

export default plugin;
