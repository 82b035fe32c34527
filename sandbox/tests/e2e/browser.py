"""Chromium, driven as a person would drive it."""

import os
import shutil

import pytest
from harness import eventually
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

ONLY_LOCAL_HOSTS = "MAP *localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.*, EXCLUDE 10.*"


class Browser:
    def __init__(self):
        program, driver = shutil.which("chromium"), shutil.which("chromedriver")
        if not program or not driver:
            pytest.skip("chromium and chromium-driver are not installed")
        options = webdriver.ChromeOptions()
        options.binary_location = program
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        for flag in "--headless", "--window-size=1440,900", "--disable-gpu", "--disable-dev-shm-usage":
            options.add_argument(flag)
        options.add_argument(f"--host-resolver-rules={ONLY_LOCAL_HOSTS}")
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")  # it does not start as root otherwise
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(driver))
        self.script = self.driver.execute_script

    def open(self, url):
        """In a new tab, which has no key."""
        if len(self.driver.window_handles) > 1:
            self.driver.close()
        self.driver.switch_to.window(self.driver.window_handles[0])
        self.driver.switch_to.new_window("tab")
        self.driver.get(url)
        self.driver.get_log("browser")

    def sign_in(self, url, key):
        self.open(url)
        self.await_text("#sign-in", "API key")
        self.press(key, Keys.ENTER)
        self.await_text("nav", "Sandboxes")

    def press(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)

    def click(self, selector):
        self.driver.find_element(By.CSS_SELECTOR, selector).click()

    def texts(self, selector):
        """Of the elements that are displayed."""
        found = "[...document.querySelectorAll(arguments[0])].filter(node => node.checkVisibility())"
        return self.script(f"return {found}.map(node => node.textContent)", selector)

    def await_text(self, selector, words):
        return eventually(lambda: next((text for text in self.texts(selector) if words in text), None), 120)

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
