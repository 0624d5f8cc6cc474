"""SIGTERM and SIGHUP commit the open writers' steps, and then kill as they would have."""

import signal
import subprocess
import sys
from textwrap import dedent

import pytest

import trajstore

PRELUDE = """
import ctypes, faulthandler, multiprocessing, os, signal, sys, threading, time
import trajstore
from trajstore._storage.local import LocalStorage
from trajstore._write import termination

writers = []

def record(steps=10):
    writers.append(trajstore.open(sys.argv[1], "a").writer(flush_seconds=None))
    for t in range(steps):
        writers[-1].add({"x": t}, done=t == 4)
    return writers[-1]

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
"""


def command(path, program):
    return [sys.executable, "-c", PRELUDE + dedent(program), path]


def run(path, program):
    """The program's exit status and output, and how many steps the store then has."""
    done = subprocess.run(command(path, program), stdout=subprocess.PIPE, text=True, timeout=120)
    return done.returncode, done.stdout.strip(), trajstore.open(path).num_steps


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_every_writer_commits_and_the_signal_then_kills(path, number):
    program = f"""
        signal.signal({number}, signal.SIG_DFL)
        record().close()
        record(), record()
        os.kill(os.getpid(), {number})
        time.sleep(60)
    """
    assert run(path, program) == (-number, "", 30)


def test_a_writer_that_another_thread_made_commits(path):
    program = """
        threading.Thread(target=lambda: (record(), terminate(), time.sleep(60))).start()
        time.sleep(60)
    """
    assert run(path, program) == (-signal.SIGTERM, "", 10)


def test_a_main_thread_that_is_stuck_in_c_does_not_keep_the_process_alive(path):
    program = """
        record()
        mutex, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        libc.pthread_mutex_lock(mutex)
        threading.Timer(0.2, terminate).start()
        libc.pthread_mutex_lock(mutex)
    """
    assert run(path, program) == (-signal.SIGTERM, "", 10)


def test_a_signal_inside_add_loses_no_step_that_was_taken(path):
    program = """
        termination._PAUSE_SECONDS = 0.05
        writer = record()
        with writer._flusher._lock:
            terminate()
        for t in range(10, 10**9):
            writer.add({"x": t}, done=False)
            print(t, flush=True)
    """
    status, printed, steps = run(path, program)
    assert status == -signal.SIGTERM
    assert steps >= 10 + len(printed.split())


@pytest.mark.parametrize("fault", ["time.sleep(600)", "os.close(-1)"])
def test_a_failing_disk_does_not_keep_the_process_alive(path, fault):
    program = f"""
        termination._COMMIT_SECONDS = 0.2
        record()
        LocalStorage.put = lambda *_: {fault}
        terminate()
        time.sleep(600)
    """
    assert run(path, program) == (-signal.SIGTERM, "", 0)


@pytest.mark.parametrize(
    "setup",
    [
        "signal.signal(signal.SIGTERM, lambda *_: None); record()",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN); record()",
        "faulthandler.register(signal.SIGTERM); record()",
        "record(); old = signal.signal(signal.SIGTERM, lambda *given: old(*given))",
    ],
)
def test_the_programs_own_handler_is_left_alone(path, setup):
    program = f"""
        {setup}
        terminate()
        writers[0].close()
        terminate()
        print("alive")
    """
    assert run(path, program) == (0, "alive", 10)


def test_a_handler_that_the_program_sets_for_a_while_gives_way_again(path):
    program = """
        record().close()
        print(signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, flush=True)
        record()
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        terminate()
        time.sleep(60)
    """
    assert run(path, program) == (-signal.SIGTERM, "True", 20)


def test_a_forked_child_dies_alone_and_commits_only_its_own_steps(path):
    program = """
        def work(_):
            record(3)
            ready.set()
            time.sleep(600)

        record()
        context = multiprocessing.get_context("fork")
        for _ in range(20):  # The signal comes before the child has run at all.
            child = context.Process(target=time.sleep, args=(600,))
            child.start(), child.terminate(), child.join()
            assert child.exitcode == -signal.SIGTERM
        ready = context.Event()
        with context.Pool(1) as pool:
            pool.map_async(work, [0])
            ready.wait()
        print(trajstore.open(sys.argv[1]).num_steps)
    """
    assert run(path, program) == (0, "3", 13)
